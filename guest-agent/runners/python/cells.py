"""Runs cells in `__main__`, one after another, until the VM ends."""

from __future__ import annotations

import ast
import json
import linecache
import os
import re
import resource
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any, NoReturn

    from cell_header import Header
    from figures import Figures
    from notebook import Notebook

IS_COROUTINE = 0x80
# A write of up to 4,096 bytes to a FIFO is atomic.
MAX_INLINE_BYTES = 4000
# `signal` wraps these in conversions that would take a tenth of a short cell.
signal: Any = sys.modules["_signal"]

# A project may well have a module of this name.
del sys.modules["resource"]


class Cells:
    def __init__(
        self,
        notebook: Notebook,
        figures: Figures,
        write: Callable[[str, str], None],
        report: Callable[[str, str, str], None],
        load_helper: Callable[[str], dict[str, Any]],
    ) -> None:
        self.notebook, self.figures = notebook, figures
        self.preloaded, self.displays = notebook.preloaded, notebook.displays
        self.write, self.report = write, report
        self.source_path = f"{self.displays.directory}/inputs"
        self.result_path = f"{self.displays.directory}/result"
        self.header: Header | None = None
        self.parse = load_helper("cell_syntax")["parse"]
        tracebacks = load_helper("tracebacks")
        self.describe, self.complain = tracebacks["describe"], tracebacks["complain"]
        self.scope, self.workspace = notebook.scope, notebook.workspace
        # The result, or None if it is in its file.
        self.result: bytes | None = None
        self.event_loop: Any = None
        self.last_cell: dict[str, Any] | None = None

    def serve(self, last_cell: dict[str, Any] | None) -> NoReturn:
        """`last_cell` has the names of that helper if the run ends with the first cell."""
        self.last_cell = last_cell
        for name in "__file__", "__cached__":
            self.scope.pop(name, None)
        sys.path[0] = self.workspace
        next_cell = os.open(f"{self.displays.directory}/next", os.O_RDONLY)
        # This costs a cell less than asking for its process ID.
        forks: list[bool] = []
        os.register_at_fork(after_in_child=lambda: forks.append(True))
        self.preloaded.has_started = True
        source = None
        while True:
            exit_code = self.run(source)
            if self.header:
                self.header.undo()
            self.preloaded.has_code_run = True
            if forks:
                os._exit(exit_code)
            if last_cell:
                self.preloaded.module("atexit")._run_exitfuncs()
                last_cell["flush_files"](self.preloaded.module("gc").get_objects())
            peak_kib = resource.getrusage(resource.RUSAGE_THREAD).ru_maxrss
            self.displays.end_cell(exit_code, peak_kib, None if exit_code else self.result)
            message = os.read(next_cell, 4096)
            source = message[1:] if message.startswith(b"=") else None
            self.displays.begin_cell()
            # `sys.stdin` may have buffered input, unless the cell came inline.
            if sys.stdin is sys.__stdin__ and (source is None or not is_open(sys.stdin)):
                self.preloaded.patch(sys, "stdin", open(0, closefd=False))
                vars(sys)["__stdin__"] = sys.stdin
            # The directory's listing may be stale.
            sys.path_importer_cache.pop(self.workspace, None)

    def run(self, source: bytes | None) -> int:
        """Without `source`, it is in its file. Returns the exit code."""
        self.result, self.notebook.shown_error = b"", None
        value = None
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                if source is None:
                    with open(self.source_path, "rb", buffering=0) as file:
                        source = file.read()
                if source[:1] == b"\x01":
                    source = self.apply_header(source)
                value = self.evaluate(source.decode(errors="replace").removeprefix("\ufeff"))
                self.deliver(value)
                if self.last_cell:
                    self.last_cell["wait_for_work"](self.event_loop)
            finally:
                self.figures.end_cell()
                if shell := self.notebook.shell:
                    shell.end_cell(value, sys.exception())
            ignore_interrupts()
        except BaseException as error:
            ignore_interrupts()
            return self.fail(error, is_shown=False)
        shown = self.notebook.shown_error
        return self.fail(shown, is_shown=True) if shown else 0

    def apply_header(self, source: bytes) -> bytes:
        """Returns what follows the header."""
        self.header = self.header or self.notebook.load_helper("cell_header")["Header"](
            self.notebook
        )
        line, _, rest = source[1:].partition(b"\n")
        self.header.apply(line.split())
        return rest

    def evaluate(self, text: str) -> object:
        notebook = self.notebook
        notebook.begin_cell(text)
        name = f"<cell {notebook.count}>"
        text, tree = self.parse(notebook, text, name)
        notebook.inputs[-1] = text.rstrip("\n")
        # Unlike text, bytes are split only where Python ends a line.
        lines = text.encode().splitlines()
        linecache.cache[name] = len(text), None, [f"{it.decode()}\n" for it in lines], name

        def build(tree: Any, mode: str) -> Any:
            return compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)

        last = tree.body[-1] if tree.body else None
        # As in a notebook, a semicolon after it keeps it quiet.
        is_quiet = last and lines[last.end_lineno - 1][last.end_col_offset :].lstrip()[:1] == b";"
        if notebook.shell:
            tree = notebook.shell.rewrite(tree)
        has_result = tree.body and isinstance(tree.body[-1], ast.Expr) and not is_quiet
        ending = build(ast.Expression(tree.body.pop().value), "eval") if has_result else None
        if tree.body:
            self.execute(build(tree, "exec"))
        return ending and self.execute(ending)

    def execute(self, code: CodeType) -> object:
        value = eval(code, self.scope)
        if not code.co_flags & IS_COROUTINE:
            return value
        self.event_loop = self.event_loop or __import__("asyncio").new_event_loop()
        task = self.event_loop.create_task(value)
        try:
            return self.event_loop.run_until_complete(task)
        finally:
            # After an interrupt it must not go on in a later cell.
            task.cancel()

    def deliver(self, value: object) -> None:
        if value is None:
            return
        self.notebook.remember(value)
        if rich := self.displays.rich:
            rich.show_result(value)
            return
        encoded = as_json(value)
        text = None if encoded else repr(value)
        self.displays.show_result(value, text)
        encoded = encoded or json.dumps(text, ensure_ascii=False)
        self.result = encoded[: MAX_INLINE_BYTES + 1].encode(errors="replace")
        # After a last cell, an exit hook may end the process before it has written its note.
        if len(self.result) > MAX_INLINE_BYTES or self.last_cell:
            self.result = None
            self.write(self.result_path, encoded)

    def fail(self, error: BaseException, is_shown: bool) -> int:
        """Returns the exit code."""
        if isinstance(error, SystemExit):
            if error.code is None or isinstance(error.code, int):
                return (error.code or 0) & 0xFF
            text = f"{error.code}\n"
        else:
            message, text = self.describe(error)
            self.report(type(error).__name__, message, text)
        if not is_shown:
            self.complain(text)
        return 1


def as_json(value: object) -> str | None:
    def plain(other: Any) -> object:
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(other, numpy.integer | numpy.floating | numpy.bool_):
            return other.item()
        raise TypeError

    try:
        text = json.dumps(
            value, allow_nan=False, ensure_ascii=False, separators=(",", ":"), default=plain
        )
    except (TypeError, ValueError, RecursionError):
        return None
    # The host refuses an integer beyond the range of a double.
    return None if len(text) > 308 and re.search(r"(?:^|[\[,:])-?\d{309}", text) else text


def is_open(file: Any) -> bool:
    try:
        return not file.closed
    except (AttributeError, ValueError):
        return False


def ignore_interrupts() -> None:
    # Not SIG_IGN, which a process that a thread starts would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
