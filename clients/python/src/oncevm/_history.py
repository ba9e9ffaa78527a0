"""A new Git directory with a repository's history, as `oncevm --history` makes it.

Nothing of the original is copied as a file. Git is asked for each thing that is wanted, so whatever
is not named here stays on this machine.
"""

import os
import re
from pathlib import Path, PurePosixPath

from . import _history_settings as settings
from ._errors import Error
from ._git import Repository, fields

# Not the stash, which may hold ignored files.
_REFS = ("refs/heads", "refs/tags", "refs/remotes", "refs/notes")
_OPERATIONS = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")


def export(source: Repository, prefix: Path, destination: Path) -> None:
    """Makes `.git` in `destination` for the directory `prefix`, and one for each submodule."""
    for path in _Export(source, prefix, destination).write_all():
        work_tree = source.work_tree / prefix / path
        if Path(os.path.realpath(work_tree)) == work_tree and (inner := Repository.at(work_tree)):
            export(inner, Path(), destination / path)


class _Export:
    def __init__(self, source: Repository, prefix: Path, destination: Path) -> None:
        self.source, self.prefix = source, prefix
        self.is_whole = not prefix.parts
        self.copy = Repository(destination, destination / ".git", is_isolated=True)

    def write(self, name: str, content: bytes) -> None:
        path = self.copy.git_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def write_all(self) -> list[str]:
        """Returns the paths of the submodules."""
        config = settings.Config(self.source)
        for name in ("refs/heads", "objects/pack"):
            (self.copy.git_directory / name).mkdir(parents=True)
        self.write("config", config.format())
        # Until it has its own pack, the copy borrows the source's objects.
        self.write("objects/info/alternates", os.fsencode(self.source.common_path("objects")))
        self.copy_ids("shallow", self.source.common_path("shallow"))
        refs, submodules = self.write_refs(), self.write_index()
        tips = b"".join(self.copy_ids(it, self.source.git_directory / it) for it in _OPERATIONS)
        missing = "--missing=allow-any" if config.is_partial else "--missing=error"
        listing = ("rev-list", "--objects", missing, "--stdin")
        if self.is_whole:
            objects = self.copy.run(*listing, "--all", "--indexed-objects", stdin=tips)
        else:
            objects, replacements = self.narrow(listing, tips)
            self.write("packed-refs", refs + replacements)
        pack = self.copy.run("pack-objects", "-q", ".git/objects/pack/pack", stdin=objects)
        if config.is_partial:
            self.write(f"objects/pack/pack-{pack.decode().strip()}.promisor", b"")
        for name, text in settings.rule_files(self.source, self.prefix).items():
            if text:
                self.write(name, text)
        self.write("config", config.text(self.is_whole))
        (self.copy.git_directory / "objects/info/alternates").unlink()
        return submodules

    def copy_ids(self, name: str, source: Path) -> bytes:
        ids = b"".join(re.findall(rb"(?m)^(?:[0-9a-f]{40}|[0-9a-f]{64})\n", settings.read(source)))
        if ids:
            self.write(name, ids)
        return ids

    def write_refs(self) -> bytes:
        """Returns the text of `packed-refs`."""
        kinds = (*_REFS, "refs/replace") if self.is_whole else _REFS
        listed = self.source.run(
            "for-each-ref", "--format=%(objectname) %(refname) %(symref)", *kinds
        )
        packed = []
        for object_id, name, target in (line.split(b" ") for line in listed.splitlines()):
            if target:
                self.write(os.fsdecode(name), b"ref: %s\n" % target)
            else:
                packed.append(b"%s %s\n" % (object_id, name))
        self.write("packed-refs", b"".join(packed))
        if branch := self.source.run("symbolic-ref", "-q", "HEAD", may_fail=True):
            self.write("HEAD", b"ref: " + branch)
        else:
            self.write_detached_head()
        return b"".join(packed)

    def write_detached_head(self) -> None:
        """`git status` names a detached head after the last checkout in its reflog."""
        self.write("HEAD", self.source.run("rev-parse", "--verify", "HEAD"))
        log = settings.read(self.source.git_directory / "logs/HEAD")
        if found := re.findall(rb"(?m)^\w+ (\w+) .*\tcheckout: moving from .* to (.*)$", log):
            commit, name = found[-1]
            entry = b"%s %s oncevm <> 1 +0000\tcheckout: moving from %s to %s\n"
            self.write("logs/HEAD", entry % (b"0" * len(commit), commit, commit, name))

    def empty_tree(self) -> bytes:
        return self.copy.run("hash-object", "-t", "tree", "--stdin").strip()

    def write_index(self) -> list[str]:
        options = "-z --cached --name-only --ita-invisible-in-index --ignore-submodules=none"
        listed = self.source.run("diff-index", *options.split(), self.empty_tree().decode())
        staged, prefix = set(fields(listed)), PurePosixPath(*self.prefix.parts)
        entries, skipped, assumed, intended, submodules = [], [], [], [], []
        for line in fields(self.source.run("ls-files", "-z", "--stage", "-v")):
            head, name = line.split(b"\t", 1)
            tag, entry, whole = head[:1], head[2:], PurePosixPath(os.fsdecode(name))
            # An index may name any path, and Git checks that only as it adds one.
            if prefix not in whole.parents or {"..", ".git"} & set(map(str.lower, whole.parts)):
                continue
            path = str(whole.relative_to(prefix))
            field = os.fsencode(path) + b"\0"
            if name not in staged:
                # `git add --intent-to-add` needs a file, and never reads it.
                self.write(f"../{path}", b"")
                intended.append(field)
                continue
            entries.append(entry + b"\t" + field)
            if tag in b"Ss":
                skipped.append(field)
            if tag.islower():
                assumed.append(field)
            if entry.startswith(b"160000"):
                submodules.append(path)
        for command, given in [
            ("update-index -z --index-info", entries),
            ("update-index -z --skip-worktree --stdin", skipped),
            ("update-index -z --assume-unchanged --stdin", assumed),
            ("--literal-pathspecs add -fN --pathspec-file-nul --pathspec-from-file=-", intended),
        ]:
            if given:
                self.copy.run(*command.split(), stdin=b"".join(given))
        return sorted(set(submodules))

    def narrow(self, listing: tuple[str, ...], tips: bytes) -> tuple[bytes, bytes]:
        """Returns the objects to pack, and refs that replace each commit's tree by the directory's.

        So the commits keep their ids, and no file from outside the directory is copied.
        """
        prefix, empty = os.fsencode(self.prefix.as_posix()), self.empty_tree()
        if b"\n" in prefix:
            raise Error("the directory's path has a line break")
        listed = self.copy.run("rev-list", "--all", "--format=%H %T", "--stdin", stdin=tips)
        commits = [it.split() for it in listed.splitlines() if not it.startswith(b"commit ")]
        names = b"".join(b"%s:%s\n" % (tree, prefix) for _, tree in commits)
        found = self.copy.run("cat-file", "--batch-check=%(objecttype) %(objectname)", stdin=names)
        subtrees = [it[5:] if it.startswith(b"tree ") else empty for it in found.splitlines()]
        given = b"".join(it + b"\n" for it in subtrees)
        objects = self.copy.run(*listing, "--indexed-objects", stdin=given)
        kept, replacements = {it[: len(empty)] for it in objects.splitlines()}, {}
        for (commit, tree), subtree in zip(commits, subtrees, strict=True):
            if tree not in kept:
                replacements[tree] = subtree
            elif tree != subtree:
                # The whole project was later moved into the directory, so this tree must stay.
                text = self.copy.run("cat-file", "commit", commit.decode())
                write = ("hash-object", "-t", "commit", "-w", "--literally", "--stdin")
                made = self.copy.run(*write, stdin=text.replace(tree, subtree, 1))
                objects, replacements[commit] = objects + made, made.strip()
        objects += self.copy.run(*listing, "--all", "--filter=tree:0", stdin=tips)
        refs = (b"%s refs/replace/%s\n" % (new, old) for old, new in replacements.items())
        return objects, b"".join(refs)
