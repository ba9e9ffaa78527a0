"""Gives a `python3` that a sandbox's command starts its own random numbers in each copy.

`site` imports this module in every interpreter of the image, also in a virtual environment.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

STANDARD_RANDOM = f"{os.path.dirname(os.__file__)}/random.py"
FUTURE_ANNOTATIONS = 0x1000000


class Imports:
    """Calls back as the program imports modules, as `PreloadedModules` does in the runner."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callable[[Any], object]] = {}
        bootstrap: Any = sys.modules["_frozen_importlib"]
        real = bootstrap._find_and_load_unlocked

        def _find_and_load_unlocked(name: str, *args: object, **options: object) -> object:
            return self.note_loaded(name, real(name, *args, **options))

        # Tracebacks and warnings leave out the frames that have importlib's file name.
        code = _find_and_load_unlocked.__code__
        _find_and_load_unlocked.__code__ = code.replace(co_filename=real.__code__.co_filename)
        bootstrap._find_and_load_unlocked = _find_and_load_unlocked

    def note_loaded(self, name: str, module: object) -> object:
        if callback := self.callbacks.get(name):
            # A project may have a `random.py` of its own.
            if name != "random" or getattr(module, "__file__", None) == STANDARD_RANDOM:
                callback(module)
        return module

    def on_import(self, name: str, callback: "Callable[[Any], object]") -> None:
        self.callbacks[name] = callback
        if name in sys.modules:
            self.note_loaded(name, sys.modules[name])

    def module(self, name: str) -> "Any":
        return __import__(name)

    def patch(self, owner: object, name: str, value: object) -> None:
        setattr(owner, name, value)


def load_helper(directory: str, name: str) -> "dict[str, Any]":
    names: dict[str, Any] = {"__name__": "oncevm"}
    with open(f"{directory}/{name}.py", "rb") as file:
        # That statement would import a module, so a flag stands in for it.
        source = file.read().replace(b"from __future__ import annotations", b"")
    exec(compile(source, file.name, "exec", FUTURE_ANNOTATIONS), names)
    return names


def start(directory: str) -> None:
    def make_native(ctypes: object) -> object:
        return load_helper(directory, "native_random")["NativeRandom"](ctypes)

    try:
        load_helper(directory, "generators")["Generators"](Imports(), make_native).start([])
    except ValueError:
        # Only the main interpreter can handle a signal.
        return


# The runner does the same for the jobs that it runs.
if (helpers := os.environ.get("ONCEVM_PYTHON_HELPERS")) and "ONCEVM_RUNNER" not in os.environ:
    start(helpers)
