"""Ends a warm interpreter without its teardown."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from preloaded import PreloadedModules

# Callbacks of weak references that only take an entry out of a container. The last is `abc`'s.
HARMLESS_CALLBACKS = {("weakref", "remove"), ("_weakrefset", "_remove"), (None, "_destroy")}


class Canary:
    """The first object that is not frozen."""


class QuickExit:
    """Skips interpreter finalization, which touches all its memory, when that is unobservable."""

    def __init__(self, preloaded: PreloadedModules) -> None:
        self.preloaded = preloaded
        self.gc = sys.modules["gc"]
        weakref, io = sys.modules["weakref"], sys.modules["io"]
        self.weak_reference, self.proxies = weakref.ref, weakref.ProxyTypes
        self.memory_files = io.StringIO, io.BytesIO
        self.generator = sys.modules["types"].GeneratorType
        self.old_count = self.untrusted = 0
        self.streams = sys.stdout, sys.stderr
        # A case's buffer and its file are made after the freeze, but are not the program's.
        self.own_files: tuple[object, ...] = ()

    def freeze(self) -> None:
        self.gc.freeze()
        self.canary = Canary()

    def attempt(self, has_succeeded: bool) -> None:
        # What was frozen is not listed, so these are the program's, unless it froze them too.
        objects = self.gc.get_objects()
        if Canary not in map(type, objects):
            return
        try:
            finalizable = self.find_finalizable(objects)
            must_unfreeze = not all(map(is_input_file, finalizable))
        except Exception:
            must_unfreeze = True
        if must_unfreeze:
            # A frozen object, such as a cache of `typing`, may be all that holds them.
            self.preloaded.close()
            self.gc.unfreeze()
        # Another module may have C code that runs at the end.
        elif has_succeeded and not finalizable and self.knows_new_modules():
            self.exit()

    def count_modules(self, has_packages: bool) -> None:
        """Call it when only the program's imports are still to come."""
        self.old_count = len(sys.modules) - self.preloaded.added_count
        # With ctypes a program can register C exit handlers. numpy imports it anyway.
        self.untrusted = 0 if has_packages else self.preloaded.entries["_ctypes"].bit

    def knows_new_modules(self) -> bool:
        preloaded = self.preloaded
        is_all_ours = len(sys.modules) == self.old_count + preloaded.added_count
        return (
            is_all_ours and not preloaded.has_loaded_other and not preloaded.taken & self.untrusted
        )

    def exit(self) -> None:
        try:
            if (sys.stdout, sys.stderr) == self.streams and not self.gc.callbacks:
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(0)
        except Exception:
            # Normal finalization will hit the same error and report it.
            return

    def find_finalizable(self, objects: list[object]) -> list[object]:
        weak = self.weak_reference, *self.proxies
        kinds = set(map(type, objects))
        suspects = {k for k in kinds if hasattr(k, "__del__") or issubclass(k, weak)}
        return [each for each in objects if type(each) in suspects and not self.is_inert(each)]

    def is_inert(self, suspect: Any) -> bool:
        kind = type(suspect)
        if kind in self.proxies:
            return False
        if any(suspect is it for it in self.own_files):
            return True
        if kind is self.generator:
            return not suspect.gi_suspended
        if hasattr(kind, "__del__"):
            return kind in self.memory_files or (kind.__module__ == "_io" and suspect.closed)
        callback = suspect.__callback__
        return callback is None or (callback.__module__, callback.__name__) in HARMLESS_CALLBACKS


def is_input_file(value: Any) -> bool:
    return type(value).__module__ == "_io" and not value.writable()
