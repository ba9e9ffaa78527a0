"""What a `rich` cell adds: its result as a display, the data behind displays, and saved images."""

from __future__ import annotations

import io
import json
import os
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from notebook import Notebook

RESULT_MARK = "application/vnd.oncevm.result"
TABLE = "application/vnd.oncevm.table+json"
CHART = "application/vnd.oncevm.chart+json"
JSON = "application/json"
TEXT = "text/plain"
MAX_DATA_BYTES = 1 << 20
INFINITY = float("inf")
# These save an image as a step of something else.
QUIET_SAVERS = "matplotlib", "PIL"


class RichResults:
    def __init__(self, notebook: Notebook) -> None:
        self.displays, self.preloaded = notebook.displays, notebook.preloaded
        self.load_helper = notebook.load_helper
        self.helpers: dict[str, dict[str, Any]] = {}
        # Whether the next display is the result's.
        self.is_mark_due = False
        self.preloaded.on_import("PIL.Image", self.patch_images)

    def helper(self, name: str) -> dict[str, Any]:
        if name not in self.helpers:
            self.helpers[name] = self.load_helper(name)
        return self.helpers[name]

    def show_result(self, value: object) -> None:
        self.is_mark_due = shows_itself = hasattr(type(value), "_ipython_display_")
        try:
            forms = self.displays.rich_forms(value)
            if forms is None and shows_itself and not self.is_mark_due:
                return
        finally:
            self.is_mark_due = False
        forms = {**(forms or {}), RESULT_MARK: ""}
        if isinstance(value, str):
            forms[TEXT] = value
        elif TEXT not in forms:
            forms[TEXT] = repr(value)
        self.displays.publish(forms)

    def mark_if_due(self, forms: dict[str, Any]) -> dict[str, Any]:
        if not (self.is_mark_due and forms):
            return forms
        self.is_mark_due = False
        return {**forms, RESULT_MARK: ""}

    def add_data(self, value: object, forms: dict[str, Any]) -> None:
        try:
            if isinstance(value, dict | list):
                mime, text = JSON, self.encode_container(value)
            elif is_instance(value, "pandas", "DataFrame"):
                mime, text = TABLE, self.encode_table(value)
            elif is_instance(value, "matplotlib.figure", "Figure") and forms.keys() - {TEXT}:
                mime, text = CHART, encode(self.helper("charts")["describe_figure"](value))
            else:
                return
        except Exception:
            # It has no such form, or too large a one, and the others are still of use.
            return
        content = text.encode(errors="replace")
        if mime == JSON or len(content) <= MAX_DATA_BYTES:
            forms.setdefault(mime, content)

    def encode_container(self, value: object) -> str:
        try:
            text = encode(value)
        except TypeError:
            text = encode(self.helper("results")["to_plain"](value))
        if len(text) > 308 and re.search(r"[\[,:]-?\d{309}", text):
            raise ValueError("the host refuses an integer beyond the range of a double")
        return text

    def encode_table(self, frame: Any) -> str:
        columns: dict[str, str] = {}
        # Each value takes at least a digit and a comma.
        size = 2 * frame.size
        for name, column in frame.items():
            if size > MAX_DATA_BYTES:
                raise ValueError("the table is too large")
            text = columns[str(name)] = encode([self.plain_entry(it) for it in column.tolist()])
            size += len(text) - 2 * len(column)
        return "{" + ",".join(f"{encode(name)}:{text}" for name, text in columns.items()) + "}"

    def plain_entry(self, value: Any) -> object:
        """One odd entry must not cost the whole table, so what JSON lacks becomes null or text."""
        if isinstance(value, float):
            return value if -INFINITY < value < INFINITY else None
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, list | tuple):
            return [self.plain_entry(it) for it in value]
        if isinstance(value, dict):
            return {str(key): self.plain_entry(it) for key, it in value.items()}
        if sys.modules["pandas"].isna(value) is True:
            return None
        try:
            plain = self.helper("results")["to_plain"](value)
        except ValueError:
            return str(value)
        return str(value) if plain is value else self.plain_entry(plain)

    def patch_images(self, module: Any) -> None:
        # A project may have a package of that name.
        if not hasattr(getattr(module, "Image", None), "save"):
            return
        real_show, real_save = module.Image.show, module.Image.save

        def show(image: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if not self.displays.rich:
                return real_show(image, *arguments, **keywords)
            return self.show_image(image)

        def save(image: Any, /, fp: Any, *arguments: Any, **keywords: Any) -> Any:
            result = real_save(image, fp, *arguments, **keywords)
            if self.displays.rich and isinstance(fp, str | bytes | os.PathLike):
                caller = str(sys._getframe(1).f_globals.get("__name__"))
                if caller.partition(".")[0] not in QUIET_SAVERS:
                    self.show_image(image)
            return result

        update_wrapper = self.preloaded.module("functools").update_wrapper
        self.preloaded.patch(module.Image, "show", update_wrapper(show, real_show))
        self.preloaded.patch(module.Image, "save", update_wrapper(save, real_save))

    def show_image(self, image: Any) -> None:
        png = io.BytesIO()
        try:
            has_png_mode = image.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
            (image if has_png_mode else image.convert("RGBA")).save(png, "PNG", compress_level=1)
        except Exception:
            self.displays.publish({TEXT: repr(image)})
        else:
            self.displays.publish({"image/png": png.getvalue(), TEXT: repr(image)})


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def encode(value: object) -> str:
    return json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
