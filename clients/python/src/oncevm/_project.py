"""Packs a directory as a tar file, with the files that Git would see."""

import contextlib
import os
import stat
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from . import _history
from ._errors import Error
from ._git import Repository, fields

CHUNK_BYTES = 256 << 10


def pack(directory: str | os.PathLike[str], history: bool) -> IO[bytes]:
    """Returns a temporary file, which the caller closes."""
    root = Path(directory).resolve(strict=True)
    if not root.is_dir():
        raise NotADirectoryError(f"{directory} is not a directory")
    with contextlib.ExitStack() as on_failure, tempfile.TemporaryDirectory() as name:
        file, staging = on_failure.enter_context(tempfile.TemporaryFile()), Path(name)
        repository = Repository.around(root)
        if history and repository is None:
            raise Error(f"{directory} is not in a Git repository, so it has no history")
        with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as tar:
            for path in _files(root, repository, staging):
                _add(tar, path, root)
            if history and repository is not None:
                copy = staging / "history"
                _history.export(repository, root.relative_to(repository.work_tree), copy)
                for path in sorted(copy.rglob("*")):
                    if ".git" in path.relative_to(copy).parts:
                        _add(tar, path, copy)
        file.seek(0)
        on_failure.pop_all()
        return file


def _files(root: Path, repository: Repository | None, staging: Path) -> Iterator[Path]:
    # Git leaves out a directory that it ignores even if that is what it was asked about.
    if repository is None or _is_ignored(root, repository):
        repository = Repository(root, staging / "empty")
        repository.run("init", "--quiet", "--template=")
    below = root.relative_to(repository.work_tree).as_posix()
    arguments = ("--literal-pathspecs", "ls-files", "-zco", "--exclude-standard", "--", below)
    for name in sorted(set(fields(repository.run(*arguments)))):
        parts = PurePosixPath(os.fsdecode(name)).parts
        path = repository.work_tree.joinpath(*parts)
        # A tracked file may have been deleted, or its directory replaced by a link.
        if ".git" in map(str.lower, parts) or not _is_inside(path, root):
            continue
        if not path.is_symlink() and (inner := Repository.at(path)):
            yield from _files(path, inner, staging)
        else:
            yield path


def _is_ignored(root: Path, repository: Repository) -> bool:
    if root == repository.work_tree:
        return False
    below = os.fsencode(root.relative_to(repository.work_tree).as_posix()) + b"\0"
    return bool(repository.run("check-ignore", "-z", "--stdin", stdin=below, may_fail=True))


def _is_inside(path: Path, root: Path) -> bool:
    is_plain = path.name != ".." and Path(os.path.realpath(path.parent)) == path.parent
    return is_plain and root in path.parents and os.path.lexists(path)


def _add(tar: tarfile.TarFile, path: Path, root: Path) -> None:
    """Unlike `TarFile.add`, it writes no hard link and no owner."""
    info, found = tarfile.TarInfo(path.relative_to(root).as_posix()), path.lstat()
    info.mode = found.st_mode & 0o777
    if stat.S_ISLNK(found.st_mode):
        info.type, info.linkname = tarfile.SYMTYPE, os.readlink(path)
        tar.addfile(info)
    elif stat.S_ISDIR(found.st_mode):
        info.type = tarfile.DIRTYPE
        tar.addfile(info)
    elif stat.S_ISREG(found.st_mode):
        info.size = found.st_size
        with path.open("rb") as content:
            tar.addfile(info, content)
