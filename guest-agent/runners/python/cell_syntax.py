"""Turns a cell into Python. Only IPython's own syntax needs IPython."""

from __future__ import annotations

import ast
import builtins
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from notebook import Notebook

# An escape, an assignment from one, a question or a pasted prompt. This is tried only on a cell
# that is not Python, so that an ordinary syntax error does not have to wait for IPython.
IPYTHON_SYNTAX = r"(?m)^\s*(?:[!%?,;/]|>>>|In \[)|=\s*[!%]|\?\s*$"
# The magics that work without `%` in a cell of one line, unless a variable has that name.
COMMANDS = """
    alias cat cd conda config cp env history ll load_ext ls lsmagic matplotlib mkdir mv pinfo pip
    precision prun pwd reload_ext reset rm rmdir run set_env time timeit who whos
""".split()


def parse(notebook: Notebook, text: str, name: str) -> tuple[str, Any]:
    """Returns the Python that the cell stands for, with the same line numbers, and its tree."""
    if text.lstrip("\r\n")[:1].isspace():
        text = remove_indent(text)
    shell = notebook.shell
    if not (is_command(text, notebook.scope) or (shell and shell.has_own_transformers())):
        try:
            return text, parse_python(text, name)
        except SyntaxError:
            if not re.search(IPYTHON_SYNTAX, text):
                raise
    # IPython drops blank lines at the start.
    blank_lines = "\n" * text.count("\n", 0, len(text) - len(text.lstrip()))
    text = blank_lines + notebook.get_shell().transform_cell(text.lstrip())
    return text, parse_python(text, name)


def parse_python(text: str, name: str) -> Any:
    flags = ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return compile(text, name, "exec", flags, dont_inherit=True)


def remove_indent(text: str) -> str:
    """Removes the first line's indent from each line that has it."""
    lines = text.split("\n")
    first = next((it for it in lines if it.strip()), "")
    indent = first[: len(first) - len(first.lstrip(" \t"))]
    rest = [it for it in lines if it.strip() and not it.lstrip().startswith("#")]
    # Python allows a comment any indent.
    if rest and not rest[0].startswith(indent):
        return text
    return "\n".join(it.removeprefix(indent) for it in lines)


def is_command(text: str, scope: dict[str, Any]) -> bool:
    word, *rest = text.split(None, 1) or [""]
    if word not in COMMANDS or word in scope or hasattr(builtins, word):
        return False
    return "\n" not in text.strip() and not (rest and rest[0].startswith(("=", ",", ":")))
