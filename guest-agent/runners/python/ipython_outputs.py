"""Connects IPython's display machinery to the runner's displays."""

from __future__ import annotations

import sys

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.formatters import DisplayFormatter, PlainTextFormatter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# In place of a text that is just the object's `repr`, which may be long and not be needed.
REPR = object()
STANDARD_PRINTERS = "IPython.lib.pretty", "IPython.core.formatters"


class Publisher(DisplayPublisher):  # type: ignore[misc]
    def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
        """An update is one more display, since the client may already have the first."""
        self.shell.notebook.displays.send(data)

    def clear_output(self, wait: bool = False) -> None:
        """What was sent cannot be taken back."""


class ResultHook(DisplayHook):  # type: ignore[misc]
    """Shows the values that are not the cell's result, such as that of a nested `run_cell`."""

    def __call__(self, result: object = None) -> None:
        if result is not None:
            self.fill_exec_result(result)
            self.shell.notebook.displays.display(result)

    def flush(self) -> None:
        self.shell.notebook.forget_outputs()


class TextFormatter(PlainTextFormatter):  # type: ignore[misc]
    """Leaves an object to its `repr`, as without a shell, unless the program asked for more."""

    def __call__(self, value: object) -> object:
        try:
            is_custom = getattr(self.lookup(value), "__module__", "") not in STANDARD_PRINTERS
        except KeyError:
            is_custom = False
        if is_custom or hasattr(type(value), "_repr_pretty_"):
            return super().__call__(value) or REPR
        return REPR


class Formatter(DisplayFormatter):  # type: ignore[misc]
    # Above 0 while it formats. A form that fails is left out, and the cell goes on.
    depth = 0

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        self.formatters["text/plain"] = TextFormatter(parent=self)

    def rich_forms(self, value: object, **filters: object) -> dict[str, Any] | None:
        """Returns None if the object has displayed itself."""
        self.depth += 1
        try:
            forms = super().format(value, **filters)[0]
        finally:
            self.depth -= 1
        return {mime: it for mime, it in forms.items() if it is not REPR} if forms else None

    def format(self, obj: object, include: Any = None, exclude: Any = None) -> tuple[Any, Any]:
        forms = self.parent.notebook.displays.all_forms(obj, include=include, exclude=exclude)
        wanted = [it for it in forms if it in (include or forms) and it not in (exclude or ())]
        return {it: forms[it] for it in wanted}, {}


def configure_figures(shell: Any, settings: Any) -> None:
    """Applies `%config InlineBackend.NAME = VALUE`."""
    from IPython.core.pylabtools import select_figure_formats

    formats = settings.get("figure_format") or settings.get("figure_formats") or "png"
    select_figure_formats(shell, formats, **settings.get("print_figure_kwargs", {}))
    sys.modules["matplotlib"].rcParams.update(settings.pop("rc", {}))
