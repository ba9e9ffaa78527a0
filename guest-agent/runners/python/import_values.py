"""Fingerprints a module's globals after its import.

Tracing cannot see native code read the clock or draw random numbers. Comparing two imports can.
"""

from __future__ import annotations

import os
import sys

# Where the kernel maps memory. An object's address is not the same twice.
ADDRESSES = range(1 << 46, 1 << 47)
VALUE_CLASSES = {("datetime", "date"), ("datetime", "time"), ("numpy", "generic")}
MAX_ITEMS = 64


def fingerprints(module: object) -> dict[str, int]:
    """Hashes the globals that are numbers, text or times. Hashes are comparable across forks."""
    if not isinstance(module, type(sys)):
        return {}
    pid = os.getpid()
    found = {name: fingerprint(it, pid) for name, it in list(vars(module).items())}
    return {name: it for name, it in found.items() if it is not None}


def fingerprint(value: object, pid: int, is_item: bool = False) -> int | None:
    if type(value) is int:
        return None if value == pid or value in ADDRESSES else hash(value)
    if type(value) is str or type(value) is bytes:
        return hash(value)
    if (type(value) is tuple or type(value) is list) and not is_item:
        return hash(tuple(fingerprint(it, pid, True) or 0 for it in value[:MAX_ITEMS]))
    classes = ((it.__module__, it.__name__) for it in type(value).__mro__)
    if type(value) is float or any(it in VALUE_CLASSES for it in classes if type(it[0]) is str):
        return hash(str(value))
    return None
