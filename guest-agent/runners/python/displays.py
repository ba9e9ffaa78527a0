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
    from typing import Any

DISPLAY = "/run/oncevm/job/display"
NOTES = "/run/oncevm/job/notes"
SEEN = "/run/oncevm/job/seen"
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
}
BINARY = ("image/png", "image/jpeg", "image/gif", "application/pdf")


class Displays:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.notes, self.seen = os.open(NOTES, os.O_WRONLY), os.open(SEEN, os.O_RDONLY)
        self.lock = _thread.allocate_lock()
        # The agent reads no displays between cells, so they are queued for the next cell.
        self.is_open = True
        self.queued: list[dict[str, bytes]] = []

    def display(self, *values: object, mime: str | None = None) -> None:
        """Shows each value as a notebook would. With `mime`, a value is the content itself."""
        for value in values:
            if mime:
                self.send({mime: value.encode() if isinstance(value, str) else value})
            else:
                self.send(rich_forms(value) | {"text/plain": repr(value)})

    def show_result(self, value: object, text: str | None) -> None:
        """`text` is given for a value that has no JSON form, which is then always shown."""
        if (forms := rich_forms(value)) or text is not None:
            self.send(forms | {"text/plain": repr(value) if text is None else text})

    def send(self, forms: dict[str, Any]) -> None:
        contents = {check_mime(mime): as_bytes(mime, content) for mime, content in forms.items()}
        if os.getpid() != self.pid:
            return
        with self.lock:
            self.queued = [*self.queued, contents][-MAX_QUEUED:]
            if self.is_open:
                self.send_queued()

    def send_queued(self) -> None:
        while self.queued:
            flush_outputs()
            with open(DISPLAY, "wb") as file:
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


def rich_forms(value: Any) -> dict[str, Any]:
    figures = sys.modules.get("matplotlib.figure")
    if figures and isinstance(value, figures.Figure):
        return {"image/png": draw_and_close(value)}
    forms = dict(call(value, "_repr_mimebundle_", include=None, exclude=None) or {})
    for mime, method in METHODS.items():
        if mime not in forms and (content := call(value, method)) is not None:
            forms[mime] = content
    forms.pop("text/plain", None)
    return forms


def call(value: object, method: str, **arguments: object) -> Any:
    # Looking the method up on the type skips classes, and objects that fake every attribute.
    if not callable(getattr(type(value), method, None)):
        return None
    try:
        content = getattr(value, method)(**arguments)
    except NotImplementedError:
        return None
    except Exception as error:
        print(f"{type(value).__name__}.{method} failed: {error!r}", file=sys.stderr)
        return None
    # The second part of a pair is metadata.
    return content[0] if isinstance(content, tuple) else content


def draw_and_close(figure: Any) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", bbox_inches="tight")
    if helpers := sys.modules.get("matplotlib._pylab_helpers"):
        helpers.Gcf.destroy_fig(figure)
    return png.getvalue()


def as_bytes(mime: str, content: object) -> bytes:
    if isinstance(content, bytes | bytearray | memoryview):
        return bytes(content)
    if not isinstance(content, str):
        return json.dumps(content).encode()
    # A `_repr_png_` may give base64.
    return binascii.a2b_base64(content) if mime in BINARY else content.encode(errors="replace")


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
