"""What a cell finds around it in a notebook: `In`, `Out`, `_`, `display` and `get_ipython`.

Importing IPython takes far longer than a cell, so its shell is made only when one is needed.
"""

from __future__ import annotations

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from displays import Displays
    from preloaded import PreloadedModules

# As in IPython.
MAX_OUTPUTS = 1000
UNDERSCORES = "_", "__", "___"
BUILTINS = vars(builtins)


class Notebook:
    def __init__(
        self,
        preloaded: PreloadedModules,
        displays: Displays,
        load_helper: Callable[[str], dict[str, Any]],
    ) -> None:
        self.preloaded, self.displays, self.load_helper = preloaded, displays, load_helper
        self.scope = vars(sys.modules["__main__"])
        self.workspace = os.getcwd()
        self.count = 0
        # Each cell as it was given, and as Python.
        self.raw_inputs, self.inputs = [""], [""]
        self.outputs: dict[int, object] = {}
        self.recent: list[object] = []
        self.names = {
            "In": self.inputs,
            "Out": self.outputs,
            "_ih": self.inputs,
            "_oh": self.outputs,
            "_dh": [self.workspace],
            "get_ipython": self.get_shell,
        }
        self.scope.update(self.names)
        self.shell: Any = None
        self.stand_in = ZMQInteractiveShell(self.get_shell)
        self.has_ipython = False
        # An error that IPython has printed and not raised, as it does for `%run`.
        self.shown_error: BaseException | None = None
        BUILTINS.update(display=displays.display, get_ipython=self.get_ipython, __IPYTHON__=True)
        displays.get_shell = self.get_shell
        preloaded.on_import("IPython", self.introduce_shell)

    def hide_from_libraries(self) -> None:
        """Where IPython is not installed, one that found a notebook would fail to use it."""
        del BUILTINS["get_ipython"], BUILTINS["__IPYTHON__"]

    def get_ipython(self) -> Any:
        """For libraries, most of which only want to know whether this is a notebook."""
        return self.shell or self.stand_in

    def get_shell(self) -> Any:
        if not self.shell:
            # A project's files must not take the place of IPython's imports.
            path = sys.path[:]
            sys.path[:] = [it for it in path if it not in ("", self.workspace)]
            try:
                self.start_shell(__import__("IPython").InteractiveShell)
            finally:
                sys.path[:] = path
        return self.shell

    def start_shell(self, base: Any) -> None:
        self.preloaded.patch(base, "_instance", None)
        try:
            make_shell = self.load_helper("ipython_shell")["ZMQInteractiveShell"]
            self.shell = self.displays.shell = make_shell(self)
        finally:
            self.preloaded.patch(base, "_instance", self.get_ipython())

    def introduce_shell(self, ipython: Any) -> None:
        """Lets IPython's own functions find the shell. A project's `IPython.py` has none."""
        if base := getattr(ipython, "InteractiveShell", None):
            self.has_ipython = True
            self.preloaded.patch(base, "_instance", self.get_ipython())

    def begin_cell(self, source: str) -> None:
        self.count += 1
        self.raw_inputs.append(source)
        self.inputs.append(source)
        # Otherwise a warning would be shown only for the first cell that has it on that line.
        self.scope.pop("__warningregistry__", None)
        if self.has_ipython:
            self.get_shell().begin_cell()

    def remember(self, value: object) -> None:
        # The program may have a `_` of its own there, as gettext installs.
        if BUILTINS.get("_", self) is (self.recent[0] if self.recent else self):
            self.recent = [value, *self.recent[:2]]
            BUILTINS.update(zip(UNDERSCORES, self.recent, strict=False))
        if value is not self.outputs:
            self.outputs[self.count] = self.scope[f"_{self.count}"] = value
        if len(self.outputs) > MAX_OUTPUTS:
            for number in [*self.outputs][: MAX_OUTPUTS // 5]:
                del self.outputs[number]
                self.scope.pop(f"_{number}", None)

    def forget_outputs(self) -> None:
        for name, value in zip(UNDERSCORES, self.recent, strict=False):
            if BUILTINS.get(name) is value:
                del BUILTINS[name]
        for number in self.outputs:
            self.scope.pop(f"_{number}", None)
        self.outputs.clear()
        self.recent = []


class ZMQInteractiveShell:
    """The shell's stand-in until it is used. Libraries know Jupyter by this name and `kernel`."""

    __slots__ = ("get_shell",)
    get_shell: Callable[[], Any]
    kernel = type(sys.implementation)()

    def __init__(self, get_shell: Callable[[], Any]) -> None:
        object.__setattr__(self, "get_shell", get_shell)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.get_shell(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.get_shell(), name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.get_shell())
