"""Finds the globals and the attributes of modules that a piece of bytecode uses."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType
    from typing import Any

bootstrap: Any = sys.modules["_frozen_importlib"]
BUILTINS = vars(sys.modules["builtins"])
STREAMS = "stdin", "stdout", "stderr"
ATTRIBUTE_SHIFT = int(sys.version_info >= (3, 12))


def instructions(
    code: CodeType, lines: set[int] | None, opnames: list[str]
) -> Iterator[tuple[str, int]]:
    """Like `dis.get_instructions`, but only for `lines`, and many times faster."""
    raw, high = code.co_code, 0
    for start, end, line in code.co_lines():
        if lines is None or line in lines:
            for at in range(start, end, 2):
                if raw[at]:
                    name, argument = opnames[raw[at]], high | raw[at + 1]
                    high = argument << 8 if name == "EXTENDED_ARG" else 0
                    if not high:
                        yield name, argument


def find_reads(
    code: CodeType, scope: dict[str, Any], lines: set[int] | None, opnames: list[str]
) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields a module's namespace and a name in it, for each one that is used on `lines`.

    For a constant key of sys.modules, the namespace is sys.modules. If only a stream's encoding is
    used, its name ends in `.encoding`.
    """
    # The value on top of the stack, as far as it is known, and the module being imported from.
    top: Any = None
    source: Any = None
    aliases: dict[object, Any] = {}
    constants: list[Any] = [0, None]
    steps = [*instructions(code, lines, opnames), ("", 0), ("", 0)]
    for at, (operation, argument) in enumerate(steps):
        owner = vars(top) if isinstance(top, type(sys)) else None
        previous, top, name = top, None, None
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            name = code.co_names[argument >> (operation == "LOAD_GLOBAL")]
            owner = scope if name in scope or name in aliases else BUILTINS
            top = aliases.get(name)
        elif operation == "LOAD_ATTR":
            name = code.co_names[argument >> ATTRIBUTE_SHIFT]
        elif operation in ("LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"):
            name = code.co_names[argument]
        elif operation == "LOAD_CONST":
            constants = [constants[1], code.co_consts[argument]]
            # As in `getattr(module, "name")`.
            name = constants[1] if isinstance(constants[1], str) else None
        elif operation == "IMPORT_NAME":
            source = find_imported(code.co_names[argument], scope, *constants)
            top = source
            if source and constants[1] == ("*",):
                yield from ((vars(source), it) for it in list(vars(source)) if it[0] != "_")
        elif operation == "IMPORT_FROM":
            owner, name = source and vars(source), code.co_names[argument]
        elif operation in ("STORE_NAME", "STORE_FAST") and owner:
            aliases[code.co_names[argument] if operation == "STORE_NAME" else argument] = previous
        elif operation == "LOAD_FAST":
            top = aliases.get(argument)
        if owner is vars(sys) and name == "modules":
            # As in `"name" in sys.modules` and `sys.modules.get("name")`.
            for near, index in steps[at - 2], steps[at + 1], steps[at + 2]:
                if near == "LOAD_CONST" and isinstance(code.co_consts[index], str):
                    yield sys.modules, code.co_consts[index]
        elif owner is vars(sys) and name in STREAMS and reads_encoding(code, *steps[at + 1]):
            yield owner, f"{name}.encoding"
        elif owner and name:
            yield owner, name
            if operation != "LOAD_CONST":
                top = owner.get(name, top)


def reads_encoding(code: CodeType, operation: str, argument: int) -> bool:
    return operation == "LOAD_ATTR" and code.co_names[argument >> ATTRIBUTE_SHIFT] == "encoding"


def find_imported(name: str, scope: dict[str, Any], level: object, fromlist: object) -> Any:
    if level and scope.get("__package__"):
        try:
            name = bootstrap._resolve_name(name, scope["__package__"], level)
        except ImportError:
            return None
    module = sys.modules.get(name if fromlist else name.partition(".")[0])
    return module if isinstance(module, type(sys)) else None
