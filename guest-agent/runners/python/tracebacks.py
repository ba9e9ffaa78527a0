"""Prints a cell's errors as Python would, without the frames that ran the cell."""

from __future__ import annotations

import sys
import traceback

OUR_FILES = "/run/oncevm/runner/"
# The code that runs magics and formatters.
IPYTHON_FILES = "-packages/IPython/", "-packages/decorator", "<decorator-gen-"


def describe(error: BaseException) -> tuple[str, str]:
    """Returns the error's message and its traceback."""
    trace = error.__traceback__
    while trace and not trace.tb_frame.f_code.co_filename.startswith("<cell "):
        trace = trace.tb_next
    # A `__repr__` from a library fails with no frame of a cell's beneath it.
    summary = traceback.TracebackException(
        type(error), error, trace or error.__traceback__, compact=True
    )
    summary.stack[:] = [it for it in summary.stack if not is_machinery(it.filename)]
    return str(summary), "".join(summary.format())


def is_machinery(file: str) -> bool:
    return file.startswith(OUR_FILES) or any(it in file for it in IPYTHON_FILES)


def complain(text: str) -> None:
    """The program may have closed or replaced `sys.stderr`."""
    try:
        sys.stderr.write(text)
    except Exception:
        return
