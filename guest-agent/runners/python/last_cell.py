"""Waits for a cell's threads and tasks and flushes its files, when the run ends with that cell."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_WAIT_SECONDS = 10
NOTICE = "oncevm: the run ended with a thread or task still running; wait for it in the cell\n"
clock = sys.modules["time"].monotonic
IOBase = sys.modules["_io"]._IOBase


def wait_for_work(event_loop: Any) -> None:
    deadline = clock() + MAX_WAIT_SECONDS
    if not (wait_for_tasks(event_loop, deadline) and wait_for_threads(deadline)):
        sys.stderr.write(NOTICE)


def wait_for_tasks(event_loop: Any, deadline: float) -> bool:
    asyncio: Any = sys.modules.get("asyncio")
    while event_loop and (tasks := asyncio.all_tasks(event_loop)):
        if clock() > deadline:
            return False
        event_loop.run_until_complete(asyncio.wait(tasks, timeout=deadline - clock()))
    return True


def wait_for_threads(deadline: float) -> bool:
    threading: Any = sys.modules.get("threading")

    def find_working() -> list[Any]:
        others = set(threading.enumerate()) - {threading.current_thread()}
        return [it for it in others if not it.daemon and it.is_alive()]

    if not hasattr(threading, "_threading_atexits") or not find_working():
        return True
    # These tell the threads of each pool to end once they have no more to do.
    for hook in threading._threading_atexits:
        threading.Thread(target=hook, daemon=True).start()
    while working := find_working():
        if clock() > deadline:
            return False
        working[0].join(deadline - clock())
    return True


def flush_files(objects: list[object]) -> None:
    zip_file = getattr(sys.modules.get("zipfile"), "ZipFile", IOBase)
    kinds = {it for it in set(map(type, objects)) if issubclass(it, IOBase | zip_file)}
    files = [it for it in objects if type(it) in kinds]
    plain = [(it, "flush") for it in files if type(it).__module__ == "_io"]
    # An archive or a compressed file is whole only once it is closed. It may be inside a plain one.
    others = [(it, "close") for it in files if type(it).__module__ != "_io"]
    for file, method in plain + others + plain:
        try:
            getattr(file, method)()
        except Exception:
            # It is closed already, or the interpreter's end would fail in the same way.
            continue
