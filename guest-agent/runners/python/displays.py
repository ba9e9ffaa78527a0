"""Sends figures and rich objects to the agent, which keeps them in order with the output."""

from __future__ import annotations

import _thread
import binascii
import io
import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from rich_results import RichResults

MAX_QUEUED = 100

# In order of preference.
METHODS = {
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "image/svg+xml": "_repr_svg_",
    "application/pdf": "_repr_pdf_",
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "application/json": "_repr_json_",
    "application/javascript": "_repr_javascript_",
}
TEXT = "text/plain"
ORDER = {mime: rank for rank, mime in enumerate([*METHODS, TEXT], 1)}
PLAIN_TYPES = int, float, bool, str, list, tuple, dict


class Displays:
    def __init__(self, directory: str) -> None:
        self.pid, self.directory = os.getpid(), directory
        self.notes = os.open(f"{directory}/notes", os.O_WRONLY)
        self.seen = os.open(f"{directory}/seen", os.O_RDONLY)
        self.lock = _thread.allocate_lock()
        # The agent reads no displays between cells, so they are queued for the next cell.
        self.is_open = True
        self.queued: list[dict[str, bytes]] = []
        # In a cell, IPython's shell if there is one yet, and what makes it.
        self.shell: Any = None
        self.get_shell: Callable[[], Any] | None = None
        # Set during a cell whose header asks for more forms.
        self.rich: RichResults | None = None

    def display(self, *values: object, mime: str | None = None, **options: object) -> object:
        """Shows each value as a notebook would. With `mime`, a value is the content itself."""
        if options and self.get_shell:
            self.get_shell()
            return sys.modules["IPython.core.display_functions"].display(*values, **options)
        for value in values:
            if mime:
                self.publish({mime: value.encode() if isinstance(value, str) else value})
            else:
                self.publish(self.all_forms(value))
        return None

    def show_result(self, value: object, text: str | None) -> None:
        """`text` is given for a value that has no JSON form, which is then always shown."""
        forms = self.rich_forms(value)
        if forms or (forms is not None and text is not None):
            if TEXT not in forms:
                forms[TEXT] = repr(value) if text is None else text
            self.publish(forms)

    def all_forms(self, value: object, **filters: object) -> dict[str, Any]:
        forms = self.rich_forms(value, **filters)
        if forms is not None and TEXT not in forms:
            forms[TEXT] = repr(value)
        return forms or {}

    def rich_forms(self, value: object, **filters: object) -> dict[str, Any] | None:
        """The forms other than its `repr`, or None if the object has displayed itself."""
        forms = None if self.shell else ordinary_forms(value)
        if forms is None and self.get_shell:
            try:
                shell = self.get_shell()
            except ModuleNotFoundError:
                forms = forms_from_methods(value) or {}
            else:
                forms = shell.display_formatter.rich_forms(value, **filters)
        figures = sys.modules.get("matplotlib.figure")
        if figures and isinstance(value, figures.Figure) and forms is not None:
            # One with only its background has nothing to show.
            if forms.keys() <= {TEXT} and len(value.get_children()) > 1:
                forms["image/png"] = draw(value)
            if helpers := sys.modules.get("matplotlib._pylab_helpers"):
                helpers.Gcf.destroy_fig(value)
        if (rich := self.rich) and forms is not None:
            rich.add_data(value, forms)
        return forms

    def publish(self, forms: dict[str, Any]) -> None:
        if not self.shell:
            self.send(forms)
        elif forms:
            # `%%capture` replaces the publisher.
            self.shell.display_pub.publish(forms)

    def send(self, forms: dict[str, Any]) -> None:
        if rich := self.rich:
            forms = rich.mark_if_due(forms)
        mimes = sorted(forms, key=lambda it: ORDER.get(it, 0))
        contents = {check_mime(mime): as_bytes(mime, forms[mime]) for mime in mimes}
        if not contents or os.getpid() != self.pid:
            return
        with self.lock:
            self.queued = [*self.queued, contents][-MAX_QUEUED:]
            if self.is_open:
                self.send_queued()

    def send_queued(self) -> None:
        while self.queued:
            flush_outputs()
            with open(f"{self.directory}/display", "wb") as file:
                for mime, content in self.queued.pop(0).items():
                    file.writelines([f"{mime} {len(content)}\n".encode(), content])
            os.write(self.notes, b"display\n")
            os.read(self.seen, 1)

    def begin_cell(self) -> None:
        with self.lock:
            self.is_open = True
            self.send_queued()

    def end_cell(self, exit_code: int, peak_kib: int, result: bytes | None) -> None:
        inline = b"" if result is None else b" =" + result
        with self.lock:
            self.is_open = False
            flush_outputs()
            os.write(self.notes, b"%d %d%s\n" % (exit_code, peak_kib, inline))


def ordinary_forms(value: object) -> dict[str, Any] | None:
    """Gives what IPython would. None leaves to IPython its own protocols, and methods that fail."""
    if type(value) in PLAIN_TYPES:
        return {}
    try:
        # This skips objects that fake every attribute.
        if getattr(value, "_ipython_canary_method_should_not_exist_", None) is not None:
            return {}
    except Exception:
        return {}
    if find_method(value, "_ipython_display_") or hasattr(type(value), "_repr_pretty_"):
        return None
    return forms_from_methods(value)


def forms_from_methods(value: object) -> dict[str, Any] | None:
    """None if one of them fails."""
    try:
        forms = {**(call(value, "_repr_mimebundle_", include=None, exclude=None) or {})}
        for mime, method in METHODS.items():
            if mime not in forms and (content := call(value, method)) is not None:
                kinds = str | bytes if is_binary(mime) else str
                if not isinstance(content, list | dict if mime == "application/json" else kinds):
                    return None
                forms[mime] = content
    except Exception:
        return None
    return forms


def find_method(value: object, name: str) -> Any:
    try:
        method = getattr(value, name, None)
    except Exception:
        return None
    is_for_instances = isinstance(value, type) and not hasattr(method, "__func__")
    return method if callable(method) and not is_for_instances else None


def call(value: object, name: str, **arguments: object) -> Any:
    try:
        content = method(**arguments) if (method := find_method(value, name)) else None
    except NotImplementedError:
        return None
    # The second part of a pair is metadata.
    return content[0] if isinstance(content, tuple) and len(content) == 2 else content


def draw(figure: Any) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", bbox_inches="tight")
    return png.getvalue()


def is_binary(mime: str) -> bool:
    return mime == "application/pdf" or (mime.startswith("image/") and "svg" not in mime)


def as_bytes(mime: str, content: object) -> bytes:
    if isinstance(content, bytes | bytearray | memoryview):
        return bytes(content)
    if not isinstance(content, str):
        return json.dumps(content).encode()
    # A `_repr_png_` may give base64.
    return binascii.a2b_base64(content) if is_binary(mime) else content.encode(errors="replace")


def check_mime(mime: str) -> str:
    names = [name.translate(dict.fromkeys(b"+-._")) for name in mime.split("/")]
    if len(mime) > 100 or len(names) != 2 or not all(it.isascii() and it.isalnum() for it in names):
        raise ValueError(f"{mime!r} is not a media type such as 'text/html'")
    return mime


def flush_outputs() -> None:
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except Exception:
            # The program may have closed or replaced it.
            continue
