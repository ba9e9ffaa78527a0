"""The settings and rules of a repository's copy. None names a program or a credential."""

import os
import re
from pathlib import Path

from ._git import Repository, fields

_OUTER_ATTRIBUTES = "info/outer-attributes"
# A `*` stands for a subsection's name.
_KEPT = {
    "branch.*.merge",
    "core.abbrev",
    "core.autocrlf",
    "core.eol",
    "core.filemode",
    "core.ignorecase",
    "core.quotepath",
    "core.symlinks",
    "diff.ignoresubmodules",
    "diff.renames",
    "log.date",
    "log.decorate",
    "remote.*.fetch",
    "remote.*.partialclonefilter",
    "remote.*.promisor",
    "status.renames",
    "status.showuntrackedfiles",
    "submodule.*.active",
    "submodule.*.ignore",
    "submodule.active",
    "user.email",
    "user.name",
}
_SPARSE = {"core.sparsecheckout", "core.sparsecheckoutcone"}
# With an `@` in the path, what looked like the host may be the start of a password.
_URLS = (
    re.compile(r"((?:https?|ssh|git)://)(?:([^/]*)@)?([\w.:\[\]-]*/[^@?#]*)[^@]*", re.ASCII),
    re.compile(r"()(?:([^:]*)@)?([\w.\[\]-]*:(?!:|//)[^@?#]*)[^@]*", re.ASCII),
)


class Config:
    def __init__(self, source: Repository) -> None:
        listed = map(os.fsdecode, fields(source.run("config", "-z", "--list")))
        parts = (it.partition("\n") for it in listed)
        self._settings = [(key, value if has else "true") for key, has, value in parts]
        promises = (".promisor", "extensions.partialclone")
        self.is_partial = any(key.endswith(promises) for key, _ in self._settings)

    def format(self) -> bytes:
        """What Git needs to read the objects."""
        if ("extensions.objectformat", "sha256") in self._settings:
            return b"[core]\n\trepositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256\n"
        return b"[core]\n\trepositoryformatversion = 0\n"

    def text(self, is_whole: bool) -> bytes:
        text = f"[core]\n\tattributesfile = .git/{_OUTER_ATTRIBUTES}\n"
        if not is_whole:
            # Collecting garbage would look for the trees that were left out.
            text += "[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n"
            text += "[log]\n\texcludedecoration = refs/replace/\n"
        for key, value in self._settings:
            section, _, rest = key.partition(".")
            subsection, _, name = rest.rpartition(".")
            kept = _kept(f"{section}.*.{name}" if subsection else key, value, is_whole)
            # A URL can stand where a remote's name does.
            if kept and ":" not in subsection:
                header = f"{section} {_quoted(subsection)}" if subsection else section
                text += f"[{header}]\n\t{kept[0]} = {_quoted(kept[1])}\n"
        return self.format() + os.fsencode(text)


def _kept(pattern: str, value: str, is_whole: bool) -> tuple[str, str] | None:
    if pattern in ("remote.*.url", "submodule.*.url") and (url := public_url(value)):
        return "url", url
    if pattern == "submodule.*.url":
        # Having a URL is what makes it active.
        return "active", "true"
    is_remote = pattern == "branch.*.remote" and ":" not in value
    is_kept = pattern in _KEPT or is_remote or (is_whole and pattern in _SPARSE)
    return (pattern.rpartition(".")[2], value) if is_kept else None


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def public_url(url: str) -> str | None:
    """A network URL without its user, password, query and fragment. SSH keeps the user `git`."""
    found = next(filter(None, (it.fullmatch(url) for it in _URLS)), None)
    return found and f"{found[1]}{'git@' if found[2] == 'git' else ''}{found[3]}"


def read(path: Path) -> bytes:
    """Empty unless it is a regular file, since a link could lead to any file of this machine."""
    return path.read_bytes() if path.is_file() and not path.is_symlink() else b""


def rule_files(source: Repository, prefix: Path) -> dict[str, bytes]:
    """The ignore rules and attributes that are not among the project's own files, by name."""

    def own(name: str) -> bytes:
        return _narrowed(read(source.common_path(name)), prefix)

    def above(name: str) -> bytes:
        return b"".join(
            _narrowed(read(source.work_tree / parent / name), prefix.relative_to(parent))
            for parent in reversed(prefix.parents)
        )

    def of_user(key: str, default: str) -> bytes:
        options = ("-z", "--global", "--includes", "--type=path", "--get", key)
        named = os.fsdecode(source.run("config", *options, may_fail=True).rstrip(b"\0"))
        home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        # The user's own files are often links, and the repository cannot choose them.
        return _narrowed(read(Path(os.path.realpath(named or f"{home}/git/{default}"))), prefix)

    excludes = of_user("core.excludesFile", "ignore") + own("info/exclude") + above(".gitignore")
    return {
        # A job's source is no file of the project.
        "info/exclude": excludes + b"_oncevm_main.*\n",
        _OUTER_ATTRIBUTES: of_user("core.attributesFile", "attributes") + above(".gitattributes"),
        "info/attributes": own("info/attributes"),
        "info/sparse-checkout": read(source.git_directory / "info/sparse-checkout"),
    }


def _narrowed(text: bytes, prefix: Path) -> bytes:
    """Rewrites an ignore or attributes file for the directory that is `prefix` below it."""
    lines = re.split(r"\r?\n", os.fsdecode(text).lstrip("\ufeff"))
    rules = (_narrowed_rule(it, prefix) for it in lines if it.strip() and not it.startswith("#"))
    return os.fsencode("".join(f"{it}\n" for it in rules if it))


def _narrowed_rule(line: str, prefix: Path) -> str | None:
    if not prefix.parts or "/" not in line.split()[0].rstrip("/"):
        return line
    sign, rest = "!" if line.startswith("!") else "", line.removeprefix("!").lstrip("/")
    for name in prefix.parts:
        first, _, after = rest.partition("/")
        if first == "**":
            break
        if first not in ("*", name):
            return None
        rest = after
    return f"{sign}/{rest}" if rest else None
