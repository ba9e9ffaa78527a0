"""Buffers a case's output as Python does for a pipe, and flushes it at the time limit."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

io: Any = sys.modules["_io"]
signal: Any = sys.modules["_signal"]


def buffer_output() -> None:
    stdout: Any = sys.stdout
    # In place, since packages that were imported early may hold it.
    if isinstance(stdout.buffer, io.FileIO):
        stdout.__init__(io.BufferedWriter(stdout.buffer), stdout.encoding, stdout.errors, "\n")

    def flush_and_die(number: int, _: object) -> None:
        try:
            stdout.flush()
        finally:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    signal.signal(signal.SIGXCPU, flush_and_die)
