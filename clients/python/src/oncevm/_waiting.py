"""Collects a background process's output until something happens."""

import time

from . import _responses
from ._responses import ProcessOutput

_MAX_WAIT_MS = 60_000


class Waiting:
    def __init__(self, text: str | None, timeout_ms: int | None) -> None:
        self._text = text
        self._deadline = None if timeout_ms is None else time.monotonic() + timeout_ms / 1000
        self._outputs: list[ProcessOutput] = []
        self._tails = ["", ""]

    def wait_ms(self) -> int:
        """How long the next read may wait."""
        if self._deadline is None:
            return _MAX_WAIT_MS
        return min(max(int((self._deadline - time.monotonic()) * 1000), 0), _MAX_WAIT_MS)

    def add(self, output: ProcessOutput) -> ProcessOutput | None:
        """Returns all output once the wait is over."""
        self._outputs.append(output)
        is_over = output.has_ended or self.wait_ms() == 0
        if self._text:
            # The text may be split between two reads.
            recent = [self._tails[0] + output.stdout, self._tails[1] + output.stderr]
            is_over |= any(self._text in it for it in recent)
            self._tails = [it[-len(self._text) :] for it in recent]
        return _responses.joined(self._outputs) if is_over else None
