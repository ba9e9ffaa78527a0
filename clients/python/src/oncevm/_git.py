"""Runs this machine's Git, without letting a repository run a program."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ._errors import Error

# Git sets these for its hooks, where they may describe another repository.
_REPOSITORY_VARIABLES = ("GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_PREFIX")


@dataclass(frozen=True)
class Repository:
    work_tree: Path
    git_directory: Path
    is_isolated: bool = False
    """Whether it is one that we are making, to which none of the user's settings apply."""

    @classmethod
    def at(cls, directory: Path) -> "Repository | None":
        """The repository whose work tree is exactly this directory."""
        found = cls(directory, _follow(directory, ".git", "gitdir:") or directory / ".git")
        has_parts = all(found.common_path(it).is_dir() for it in ("objects", "refs"))
        return found if has_parts and (found.git_directory / "HEAD").exists() else None

    @classmethod
    def around(cls, directory: Path) -> "Repository | None":
        return next(filter(None, map(cls.at, (directory, *directory.parents))), None)

    def common_path(self, name: str) -> Path:
        """A path in the directory that all its work trees share."""
        return (_follow(self.git_directory, "commondir", "") or self.git_directory) / name

    def run(self, *arguments: str, stdin: bytes = b"", may_fail: bool = False) -> bytes:
        command = ["git", f"--git-dir={self.git_directory}", "--work-tree=.", "--no-pager"]
        # Reading the index can start a monitor, a hook, or the transport of a partial clone.
        command += ["-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}"]
        env = {name: it for name, it in os.environ.items() if name not in _REPOSITORY_VARIABLES}
        if self.is_isolated:
            env = {name: it for name, it in env.items() if name in ("PATH", "SYSTEMROOT")}
            env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_NO_REPLACE_OBJECTS": "1"}
        env |= {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1"}
        try:
            ended = subprocess.run(
                [*command, *arguments],
                input=stdin,
                cwd=self.work_tree,
                env=env,
                capture_output=True,
                check=False,
            )
        except FileNotFoundError as error:
            raise Error("uploading a project needs git, which is not installed") from error
        if ended.returncode != 0 and not may_fail:
            said = ended.stderr.decode(errors="replace").strip()
            raise Error(f"cannot read the Git repository in {self.work_tree}: git said {said!r}")
        return ended.stdout


def fields(output: bytes) -> list[bytes]:
    """Splits NUL-terminated fields."""
    return output.split(b"\0")[:-1]


def _follow(base: Path, name: str, prefix: str) -> Path | None:
    text = os.fsdecode((base / name).read_bytes()) if (base / name).is_file() else None
    return base / text.removeprefix(prefix).strip() if text else None
