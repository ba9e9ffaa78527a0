"""Keeps the lazy imports of preloaded modules (Python 3.15) as a program would find them."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

system: Any = sys


class LazyImports:
    def __init__(self) -> None:
        self.pending_at_start = set(system.lazy_modules)
        self.mode = system.get_lazy_imports()
        # Each global that was still unresolved when its module had loaded.
        self.unresolved: list[tuple[dict[str, Any], str, object]] = []

    def note_loaded(self, module: object) -> None:
        if isinstance(module, type(sys)):
            scope = vars(module)
            self.unresolved += [(scope, name, it) for name, it in scope.items() if is_lazy(it)]

    def reset(self) -> None:
        """Undoes what later imports resolved. Otherwise a program would use hidden modules."""
        for scope, name, lazy in self.unresolved:
            if self.resolves_to(lazy, scope.get(name)):
                scope[name] = lazy
        system.lazy_modules.clear()
        system.lazy_modules.update(self.pending_at_start)

    def note_revealed(self, names: Iterable[str]) -> None:
        system.lazy_modules.difference_update(names)

    def has_default_mode(self) -> bool:
        return system.get_lazy_imports() == self.mode and not system.get_lazy_imports_filter()

    def resolves_to(self, lazy: object, value: object) -> bool:
        """Whether `lazy` is a lazy import of `value`. It imports nothing to find out."""
        if not is_lazy(lazy) or value is None:
            return False
        # Only its text has the name: `<lazy_import 'a.b'>`, for `import a.b` or `from a import b`.
        name = repr(lazy).split("'")[1]
        parent, _, attribute = name.rpartition(".")
        return (
            value is sys.modules.get(name)
            or value is sys.modules.get(name.partition(".")[0])
            or value is getattr(sys.modules.get(parent), "__dict__", {}).get(attribute)
        )


def is_lazy(value: object) -> bool:
    return type(value).__name__ == "lazy_import" and type(value).__module__ == "builtins"
