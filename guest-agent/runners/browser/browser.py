"""Drives the Chromium that runs in this VM."""

import base64
import builtins
import json
import os
import time
from typing import Any, Self

from _devtools import PORT, BrowserError, new_tab

__all__ = ["PORT", "BrowserError", "Page", "open"]


def open(url: str = "about:blank", timeout: float = 30) -> "Page":
    """Opens a tab, and returns when its page has loaded. Each step has `timeout` seconds."""
    page = Page(timeout)
    page.goto(url)
    return page


class Page:
    """One tab."""

    def __init__(self, timeout: float) -> None:
        self.status: int | None = None
        self._connection = new_tab(timeout)
        self.send("Page.enable")
        self.send("Page.setLifecycleEventsEnabled", enabled=True)

    def send(self, method: str, **parameters: Any) -> dict[str, Any]:
        """Sends any command of the DevTools protocol."""
        return self._connection.send(method, parameters)

    def goto(self, url: str) -> None:
        """Loads a page, and sets `status` to that of its HTTP answer."""
        navigation = self.send("Page.navigate", url=url)
        if problem := navigation.get("errorText"):
            if "PROXY" in problem and "HTTP_PROXY" not in os.environ:
                problem = "this run has no egress grant"
            elif "TUNNEL" in problem:
                problem += ": no grant allows that host, or it cannot be reached"
            raise BrowserError(f"cannot load {url}: {problem}")

        def has_loaded(message: dict[str, Any]) -> bool:
            event = message.get("params", {})
            is_load = message.get("method") == "Page.lifecycleEvent" and event["name"] == "load"
            # A script may have moved on to another page before the first has loaded.
            return is_load and event["frameId"] == navigation["frameId"] and has_begun()

        def has_begun() -> bool:
            loaders = (it["params"].get("loaderId") for it in self._connection.events)
            return navigation["loaderId"] in loaders

        # A move within the page loads nothing.
        if "loaderId" in navigation:
            self._drop_events_before(navigation["loaderId"])
            self._connection.wait(has_loaded)
        entry = "performance.getEntriesByType('navigation')[0]"
        self.status = self.evaluate(f"{entry}?.responseStatus") or None

    def _drop_events_before(self, loader: str) -> None:
        events = self._connection.events
        while events and events[0]["params"].get("loaderId") != loader:
            events.popleft()

    def evaluate(self, expression: str) -> Any:
        """Returns the value of JavaScript, as far as it is JSON. A promise is awaited."""
        answer = self.send(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        if details := answer.get("exceptionDetails"):
            raise BrowserError(details.get("exception", {}).get("description", details["text"]))
        return answer["result"].get("value")

    def wait_for(self, selector: str) -> None:
        """Waits until an element matches."""
        deadline = time.monotonic() + self._connection.timeout
        while not self.evaluate(f"!!{_element(selector)}"):
            if time.monotonic() > deadline:
                raise TimeoutError(f"no element matches {selector!r}")
            time.sleep(0.05)

    def click(self, selector: str) -> None:
        """Clicks in the middle of an element."""
        self.wait_for(selector)
        x, y = self.evaluate(
            "(it => (it.scrollIntoViewIfNeeded(), it = it.getBoundingClientRect(),"
            f" [it.x + it.width / 2, it.y + it.height / 2]))({_element(selector)})"
        )
        for kind in "mousePressed", "mouseReleased":
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def type(self, selector: str, text: str) -> None:
        """Enters text into an element."""
        self.wait_for(selector)
        self.evaluate(f"{_element(selector)}.focus()")
        self.send("Input.insertText", text=text)

    def text(self, selector: str = ":root") -> str:
        """The text that an element shows."""
        self.wait_for(selector)
        return str(self.evaluate(f"{_element(selector)}.innerText"))

    def html(self) -> str:
        """The document as it is now."""
        return str(self.evaluate("document.documentElement.outerHTML"))

    def screenshot(self, path: str | os.PathLike[str] | None = None) -> bytes:
        """Returns the window as a PNG, and saves it if there is a path."""
        png = base64.b64decode(self.send("Page.captureScreenshot")["data"])
        if path is not None:
            with builtins.open(path, "wb") as file:
                file.write(png)
        return png

    def close(self) -> None:
        self.send("Target.closeTarget", targetId=self._connection.target)
        self._connection.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _element(selector: str) -> str:
    return f"document.querySelector({json.dumps(selector)})"
