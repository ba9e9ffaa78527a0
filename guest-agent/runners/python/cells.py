"""Runs cells in `__main__`, one after another, until the VM ends."""

from __future__ import annotations

import ast
import builtins
import json
import linecache
import os
import re
import resource
import signal
import sys
import traceback

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any, NoReturn

    from displays import Displays
    from figures import Figures
    from preloaded import PreloadedModules

SOURCE = "/run/oncevm/job/inputs"
RESULT = "/run/oncevm/job/result"
NEXT_CELL = "/run/oncevm/job/next"
OUR_FILES = "/run/oncevm/runner/"
IS_COROUTINE = 0x80
# A write of up to 4,096 bytes to a FIFO is atomic.
MAX_INLINE_BYTES = 4000

# A project may well have a module of this name.
del sys.modules["resource"]


class Cells:
    def __init__(
        self,
        preloaded: PreloadedModules,
        displays: Displays,
        figures: Figures,
        write: Callable[[str, str], None],
        report: Callable[[str, str, str], None],
    ) -> None:
        self.preloaded, self.displays, self.figures = preloaded, displays, figures
        self.write, self.report = write, report
        self.scope = vars(sys.modules["__main__"])
        self.workspace = os.getcwd()
        self.count = 0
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
        vars(builtins)["display"] = self.displays.display
        next_cell = os.open(NEXT_CELL, os.O_RDONLY)
        # This costs a cell less than asking for its process ID.
        forks: list[bool] = []
        os.register_at_fork(after_in_child=lambda: forks.append(True))
        self.preloaded.has_started = True
        source = None
        while True:
            exit_code = self.run(source)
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
        self.count += 1
        self.result = b""
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                if source is None:
                    with open(SOURCE, "rb", buffering=0) as file:
                        source = file.read()
                self.deliver(self.evaluate(source.removeprefix(b"\xef\xbb\xbf")))
                if self.last_cell:
                    self.last_cell["wait_for_work"](self.event_loop)
            finally:
                self.figures.end_cell()
            ignore_interrupts()
            return 0
        except BaseException as error:
            ignore_interrupts()
            return exit_code_of(error) if isinstance(error, SystemExit) else self.fail(error)

    def evaluate(self, source: bytes) -> object:
        name, lines = f"<cell {self.count}>", source.splitlines()
        shown = [f"{line.decode(errors='replace')}\n" for line in lines]
        linecache.cache[name] = len(source), None, shown, name

        def build(tree: Any, mode: str, flags: int = 0) -> Any:
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            return compile(tree, name, mode, flags, dont_inherit=True)

        tree = build(source, "exec", ast.PyCF_ONLY_AST)
        last = tree.body[-1] if tree.body else None
        is_expression = isinstance(last, ast.Expr)
        # As in a notebook, a semicolon after it keeps it quiet.
        if last and lines[last.end_lineno - 1][last.end_col_offset :].lstrip().startswith(b";"):
            is_expression = False
        ending = build(ast.Expression(tree.body.pop().value), "eval") if is_expression else None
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
        vars(builtins)["_"] = value
        encoded = as_json(value)
        text = None if encoded else repr(value)
        self.displays.show_result(value, text)
        encoded = encoded or json.dumps(text, ensure_ascii=False)
        self.result = encoded[: MAX_INLINE_BYTES + 1].encode(errors="replace")
        # After a last cell, an exit hook may end the process before it has written its note.
        if len(self.result) > MAX_INLINE_BYTES or self.last_cell:
            self.result = None
            self.write(RESULT, encoded)

    def fail(self, error: BaseException) -> int:
        trace = error.__traceback__
        while trace and not trace.tb_frame.f_code.co_filename.startswith("<cell "):
            trace = trace.tb_next
        # A `__repr__` from a library fails with no frame of a cell's beneath it.
        summary = traceback.TracebackException(
            type(error), error, trace or error.__traceback__, compact=True
        )
        summary.stack[:] = [it for it in summary.stack if not it.filename.startswith(OUR_FILES)]
        text = "".join(summary.format())
        complain(text)
        self.report(type(error).__name__, str(summary), text)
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


def exit_code_of(request: SystemExit) -> int:
    if request.code is None or isinstance(request.code, int):
        return (request.code or 0) & 0xFF
    complain(f"{request.code}\n")
    return 1


def complain(text: str) -> None:
    """The program may have closed or replaced `sys.stderr`."""
    try:
        sys.stderr.write(text)
    except Exception:
        return


def ignore_interrupts() -> None:
    # Not SIG_IGN, which a process that a thread starts would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
