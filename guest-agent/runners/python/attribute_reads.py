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
# The instructions that take a name: what each does, and how many bits of flags its argument has.
NAMED = {
    "LOAD_GLOBAL": ("global", 1),
    "LOAD_NAME": ("global", 0),
    "LOAD_FROM_DICT_OR_GLOBALS": ("global", 0),
    "LOAD_ATTR": ("attribute", 1 if sys.version_info >= (3, 12) else 0),
    "LOAD_METHOD": ("attribute", 0),
    "STORE_ATTR": ("attribute", 0),
    "DELETE_ATTR": ("attribute", 0),
    "IMPORT_NAME": ("import", 2 if sys.version_info >= (3, 15) else 0),
    "IMPORT_FROM": ("from", 0),
    "STORE_NAME": ("store", 0),
}
# The instructions for local variables. Some stand for two, with four bits of argument for each.
LOCAL = {
    "LOAD_FAST": ["local"],
    "LOAD_FAST_BORROW": ["local"],
    "LOAD_FAST_CHECK": ["local"],
    "STORE_FAST": ["store"],
    "LOAD_FAST_LOAD_FAST": ["local", "local"],
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ["local", "local"],
    "STORE_FAST_LOAD_FAST": ["store", "local"],
    "STORE_FAST_STORE_FAST": ["store", "store"],
}
SKIPPED = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL"}
OTHER: tuple[str, Any] = "", None


def decode(code: CodeType, lines: set[int] | None, opnames: list[str]) -> list[tuple[str, Any]]:
    """The steps on `lines`, in a form that is the same in every version. `dis` is far slower."""
    steps: list[tuple[str, Any]] = []
    raw, high = code.co_code, 0
    for start, end, line in code.co_lines():
        if lines is not None and line not in lines:
            continue
        for at in range(start, end, 2):
            if not raw[at]:
                continue
            name, argument = opnames[raw[at]], high | raw[at + 1]
            high = argument << 8 if name == "EXTENDED_ARG" else 0
            if name in NAMED:
                action, flag_bits = NAMED[name]
                steps.append((action, code.co_names[argument >> flag_bits]))
            elif name in LOCAL:
                indexes = divmod(argument, 16) if len(LOCAL[name]) == 2 else [argument]
                steps += zip(LOCAL[name], indexes, strict=True)
            elif name == "LOAD_CONST":
                steps.append(("constant", code.co_consts[argument]))
            elif name == "LOAD_SMALL_INT":
                steps.append(("constant", argument))
            elif name == "LOAD_COMMON_CONSTANT":
                # Of these, only None matters here.
                steps.append(("constant", None))
            elif name not in SKIPPED:
                steps.append(OTHER)
    return steps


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
    steps = [*decode(code, lines, opnames), OTHER, OTHER]
    for at, (action, argument) in enumerate(steps):
        owner = vars(top) if isinstance(top, type(sys)) else None
        previous, top, name = top, None, None
        if action == "global":
            name = argument
            owner = scope if name in scope or name in aliases else BUILTINS
            top = aliases.get(name)
        elif action == "attribute":
            name = argument
        elif action == "constant":
            constants = [constants[1], argument]
            # As in `getattr(module, "name")`.
            name = argument if isinstance(argument, str) else None
        elif action == "import":
            source = find_imported(argument, scope, *constants)
            top = source
            if source and constants[1] == ("*",):
                yield from ((vars(source), it) for it in list(vars(source)) if it[0] != "_")
        elif action == "from":
            owner, name = source and vars(source), argument
        elif action == "store" and owner:
            aliases[argument] = previous
        elif action == "local":
            top = aliases.get(argument)
        if owner is vars(sys) and name == "modules":
            # As in `"name" in sys.modules` and `sys.modules.get("name")`.
            for near, key in steps[at - 2], steps[at + 1], steps[at + 2]:
                if near == "constant" and isinstance(key, str):
                    yield sys.modules, key
        elif owner is vars(sys) and name in STREAMS and steps[at + 1] == ("attribute", "encoding"):
            yield owner, f"{name}.encoding"
        elif owner and name:
            yield owner, name
            if action != "constant":
                top = owner.get(name, top)


def find_imported(name: str, scope: dict[str, Any], level: object, fromlist: object) -> Any:
    if level and scope.get("__package__"):
        try:
            name = bootstrap._resolve_name(name, scope["__package__"], level)
        except ImportError:
            return None
    module = sys.modules.get(name if fromlist else name.partition(".")[0])
    return module if isinstance(module, type(sys)) else None
