#!/usr/bin/python3
"""The command `pip`, and `python3 -m pip`: the real one, with a hint when a download fails."""

import os
import sys

HINT = "pip: this VM has no network. Name what you need in the `packages` of the request."
QUIET = {"-q", "-qq", "-qqq", "--quiet", "-qU", "-Uq"}
# Without an index, these do not change whether a request succeeds.
HARMLESS = {*QUIET, "-U", "--upgrade", "--user", "--no-cache-dir", "--break-system-packages"}
USER_SETTINGS = "~/.config/pip", "~/.pip"


def normalize(name: str) -> str:
    return name.lower().replace("-", "_").replace(".", "_")


def find_installed() -> dict[str, str]:
    """Each project's directory."""
    found: dict[str, str] = {}
    for directory in filter(os.path.isdir, sys.path):
        for file in os.listdir(directory):
            if file.endswith((".dist-info", ".egg-info", ".egg-link")):
                found.setdefault(normalize(file.rpartition(".")[0].partition("-")[0]), directory)
    return found


def install_by_name(arguments: list[str]) -> int | None:
    """Answers a plain request without loading pip, which takes most of a minute on software KVM."""
    is_configured = any(it.startswith("PIP_") for it in os.environ) or any(
        os.path.exists(os.path.expanduser(it)) for it in USER_SETTINGS
    )
    wanted = [it for it in arguments if it not in HARMLESS]
    names = [it.translate(dict.fromkeys(b"<>!~[", "=")).partition("=")[0].strip() for it in wanted]
    are_plain = all(it[:1].isalnum() and it.replace("-", "_").isidentifier() for it in names)
    # A marker or an address.
    if is_configured or not names or not are_plain or {*";@"} & {*"".join(wanted)}:
        return None
    installed = find_installed()
    if missing := [it for it in names if normalize(it) not in installed]:
        print(f"ERROR: No matching distribution found for {missing[0]}", file=sys.stderr)
        return 1
    # Only pip can compare versions.
    if names != wanted:
        return None
    if QUIET.isdisjoint(arguments):
        for name in names:
            print(f"Requirement already satisfied: {name} in {installed[normalize(name)]}")
    return 0


def main() -> int:
    # The project's files must not take the place of pip's imports.
    if sys.path[0] in ("", os.getcwd()):
        del sys.path[0]
    is_offline = not os.environ.get("HTTPS_PROXY")
    status = install_by_name(sys.argv[2:]) if is_offline and sys.argv[1:2] == ["install"] else None
    if status is None:
        status = __import__("pip._internal.cli.main", fromlist=["main"]).main()
    if status and is_offline and {"download", "index", "install", "wheel"} & {*sys.argv}:
        print(HINT, file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
