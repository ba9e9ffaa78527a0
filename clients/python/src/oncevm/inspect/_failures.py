"""Turns the client's exceptions into those that Inspect expects."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

from inspect_ai.util import SandboxUnavailableError, SandboxUserUnsupportedError

from .._errors import Problem, TransportError

_GONE_CODES = ("unknown_sandbox", "sandbox_ended", "sandbox_paused")


@contextlib.contextmanager
def of_sandbox() -> Iterator[None]:
    try:
        yield
    except TransportError as error:
        raise SandboxUnavailableError(str(error)) from error
    except Problem as problem:
        if problem.field == "user":
            raise SandboxUserUnsupportedError(problem.detail) from problem
        if problem.retryable or problem.code in _GONE_CODES:
            raise SandboxUnavailableError(str(problem)) from problem
        raise


@contextlib.contextmanager
def of_file(path: str) -> Iterator[None]:
    """Inspect shows the model a `FileNotFoundError` and its like, and goes on with the sample."""
    try:
        with of_sandbox():
            yield
    except Problem as problem:
        if problem.code not in ("not_found", "guest_refused"):
            raise
        if found := re.search(r"\(os error (\d+)\)$", problem.detail):
            number = int(found[1])
        elif problem.detail.endswith("it is a directory"):
            number = errno.EISDIR
        else:
            raise OSError(problem.detail) from problem
        # The constructor picks the subclass by the number.
        raise OSError(number, os.strerror(number), path) from problem
