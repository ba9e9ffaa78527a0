"""Ends a warm interpreter without its teardown."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from shelf import Shelf

# Callbacks of weak references that only take an entry out of a container. The last is `abc`'s.
TIDY_CALLBACKS = {("weakref", "remove"), ("_weakrefset", "_remove"), (None, "_destroy")}


class Canary:
    """The first object that is not frozen."""


class QuickExit:
    """Skips taking the interpreter apart, which touches all its memory, if no one could tell."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf
        self.gc = sys.modules["gc"]
        weakref, io = sys.modules["weakref"], sys.modules["io"]
        self.weak_reference, self.proxies = weakref.ref, weakref.ProxyTypes
        self.memory_files = io.StringIO, io.BytesIO
        self.generator = sys.modules["types"].GeneratorType
        self.old_count = self.untrusted = 0
        self.streams = sys.stdout, sys.stderr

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
            must_thaw = not all(map(is_input_file, finalizable))
        except Exception:
            must_thaw = True
        if must_thaw:
            # A frozen object, such as a cache of `typing`, may be all that holds them.
            self.shelf.close()
            self.gc.unfreeze()
        # Another module may have C code that runs at the end.
        elif has_succeeded and not finalizable and self.knows_new_modules():
            self.exit()

    def count_modules(self, has_packages: bool) -> None:
        """Call it when only the program's imports are still to come."""
        self.old_count = len(sys.modules) - self.shelf.added_count
        # Through it a program can leave work for the C library's end. numpy imports it anyway.
        self.untrusted = 0 if has_packages else self.shelf.entries["_ctypes"].bit

    def knows_new_modules(self) -> bool:
        shelf = self.shelf
        is_all_ours = len(sys.modules) == self.old_count + shelf.added_count
        return is_all_ours and not shelf.has_loaded_other and not shelf.taken & self.untrusted

    def exit(self) -> None:
        try:
            if (sys.stdout, sys.stderr) == self.streams and not self.gc.callbacks:
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(0)
        except Exception:
            # The interpreter meets the same trouble, and reports it in its own way.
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
        if kind is self.generator:
            return not suspect.gi_suspended
        if hasattr(kind, "__del__"):
            return kind in self.memory_files or (kind.__module__ == "_io" and suspect.closed)
        callback = suspect.__callback__
        return callback is None or (callback.__module__, callback.__name__) in TIDY_CALLBACKS


def is_input_file(value: Any) -> bool:
    return type(value).__module__ == "_io" and not value.writable()
