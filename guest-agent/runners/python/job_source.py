"""Makes an interpreter that has already opened main.py run another file in its place."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

warnings: Any = sys.modules["_warnings"]
imp: Any = sys.modules["_imp"]
SHORT_BYTES = 16_384
IGNORE_ALL = ("ignore", None, Warning, None, 0)


class JobSource:
    """The interpreter compiles the other file's text under the old name.

    So warnings and syntax errors come from a compilation of ours, and the code is then renamed.
    """

    def __init__(self, old_path: str) -> None:
        """Call it while the interpreter has `old_path` open."""
        self.old_path = self.path = old_path
        self.error: SyntaxError | None = None
        fds = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        [script] = [it for it in fds if os.path.realpath(it) == old_path]
        self.fd = int(os.path.basename(script))

    def replace(self, name: str) -> bool:
        """Returns False if only a cold interpreter can report the file's error correctly."""
        self.path = f"{os.path.dirname(self.old_path)}/{name}"
        # The agent has renamed the file that is open.
        source = os.pread(self.fd, SHORT_BYTES, 0)
        if len(source) == SHORT_BYTES:
            source += os.pread(self.fd, os.fstat(self.fd).st_size, SHORT_BYTES)
        vars(sys.modules["__main__"])["__file__"] = self.path
        sys.path_importer_cache.pop(self.old_path, None)
        # `compile` and the interpreter's reader of files differ on these.
        if b"\0" in source or source.decode(errors="ignore").encode() != source:
            return False
        try:
            compile(source, self.path, "exec", dont_inherit=True)
        except SyntaxError as error:
            if not error.lineno:
                return False
            self.error = error.with_traceback(None)
            sys.excepthook = self.print_error
        except (MemoryError, RecursionError):
            # The interpreter fails likewise, with a message that names no file.
            pass
        warnings.filters.insert(0, IGNORE_ALL)
        return True

    def rename(self, code: CodeType) -> None:
        """Call it just before the code runs."""
        warnings.filters.remove(IGNORE_ALL)
        imp._fix_co_filename(code, self.path)

    def print_error(self, _: object, original: BaseException, __: object) -> None:
        assert self.error
        # At the end of a file the interpreter points at no column.
        if isinstance(original, SyntaxError) and (original.offset or 0) < 1:
            self.error.offset = original.offset
        vars(sys).update({it: self.error for it in ("last_exc", "last_value") if hasattr(sys, it)})
        sys.__excepthook__(type(self.error), self.error, None)
