"""Does random things to the files of the working directory. The argument is a seed."""

import contextlib
import mmap
import os
import random
import shutil
import sys

random.seed(sys.argv[1])
NAMES = ["a", "b", "c d", "é", "\udcff"]


def somewhere():
    return os.path.join(*random.choices(NAMES, k=random.randint(1, 3)))


def existing():
    found = [os.path.join(top, name) for top, *lists in os.walk(".") for name in sum(lists, [])]
    return random.choice(sorted(found) or ["a"])


def write(path, mode):
    with open(path, mode) as file:
        file.write(random.choice([b"", b"text\n", random.randbytes(random.choice([5, 70_000]))]))


def edit_without_a_trace():
    path = existing()
    before = os.stat(path)
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] ^= 1
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def recreate():
    path = existing()
    shutil.rmtree(path)
    os.mkdir(path)


OPERATIONS = [
    lambda: write(somewhere(), "wb"),
    lambda: write(os.path.join(existing(), random.choice(NAMES)), "wb"),
    lambda: write(existing(), "ab"),
    lambda: os.makedirs(somewhere()),
    lambda: os.symlink(random.choice(NAMES), somewhere()),
    lambda: os.link(existing(), somewhere()),
    lambda: os.rename(existing(), somewhere()),
    lambda: os.truncate(existing(), random.randint(0, 9)),
    lambda: os.chmod(existing(), random.choice([0o700, 0o755, 0o777])),
    lambda: os.remove(existing()),
    lambda: shutil.rmtree(existing()),
    edit_without_a_trace,
    recreate,
]

done = 0
while done < 25:
    with contextlib.suppress(OSError, ValueError):
        random.choice(OPERATIONS)()
        done += 1
