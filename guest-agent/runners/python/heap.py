"""Shapes the heap before the snapshot, so that a job takes few page faults."""

from __future__ import annotations

import os

# New memory costs a page fault in the guest's kernel, so the snapshot has some mapped already.
MAX_SPARE_BYTES = 28 << 20


def leave_spare_memory() -> None:
    spare = min(MAX_SPARE_BYTES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8)
    # Python's own allocator serves up to 512 bytes, of which a `bytes` takes 33 for itself.
    small = [bytes(512 - 33) for _ in range(spare * 6 // 7 // 512)]
    large = [bytearray(b".") * 65_536 for _ in range(spare // 7 // 65_536)]
    # An allocator gives memory back only when nothing after it, or in its arena, is in use.
    anchors: list[object] = [*small[::500], large[-1]]
    # The collector cannot see a cycle through code, so not even the interpreter's end frees them.
    anchors.append(leave_spare_memory.__code__.replace(co_consts=(anchors,)))


def fill_holes() -> None:
    """Uses up the free blocks among old objects, so that a job's new ones share few pages."""
    fillers: list[object] = []
    for size in range(48, 513, 16):
        in_a_row = last = 0
        while in_a_row < 24:
            fillers.append(bytes(size - 33))
            in_a_row = in_a_row + 1 if id(fillers[-1]) - last == size else 0
            last = id(fillers[-1])
    fillers.append(fill_holes.__code__.replace(co_consts=(fillers,)))
