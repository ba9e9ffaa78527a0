"""Buffers a case's output as Python does for a pipe, and flushes it at the time limit."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

io: Any = sys.modules["_io"]
signal: Any = sys.modules["_signal"]


class BufferedOutput:
    """It changes `sys.stdout` in place, since packages that were imported early may hold that."""

    def __init__(self) -> None:
        self.stdout: Any = sys.stdout
        self.raw = self.buffer = self.stdout.buffer
        if isinstance(self.raw, io.FileIO):
            # A buffer closes its file when it is freed, so it gets one of its own.
            file = io.FileIO(self.raw.fileno(), "wb", closefd=False)
            file.name = self.raw.name
            self.buffer = io.BufferedWriter(file)
            self.attach(self.buffer, write_through=False)
        signal.signal(signal.SIGXCPU, self.flush_and_die)

    def attach(self, buffer: Any, write_through: bool) -> None:
        stdout = self.stdout
        stdout.__init__(buffer, stdout.encoding, stdout.errors, "\n", write_through=write_through)

    def flush_and_die(self, number: int, _: object) -> None:
        try:
            self.stdout.flush()
        finally:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    def stop(self) -> None:
        """The interpreter's end flushes by freeing the stream, which our own references prevent."""
        try:
            self.buffer.flush()
            self.stdout.flush()
            self.attach(self.raw, write_through=True)
        except (OSError, ValueError):
            # The program has closed the stream, or has taken its buffer.
            return
