"""Runs inside the built-in Python root, and fails if anything that programs expect is missing."""

import ctypes.util
import datetime
import importlib
import locale
import pathlib
import pwd
import shutil
import socket
import subprocess
import sys
import time
import zoneinfo

OTHER_SYSTEMS = {
    "_msi",
    "_overlapped",
    "_scproxy",
    "_winapi",
    "msilib",
    "msvcrt",
    "nt",
    "winreg",
    "winsound",
}
APPLICATIONS = {"antigravity", "idlelib", "this", "turtledemo"}
for module in sys.stdlib_module_names - OTHER_SYSTEMS - APPLICATIONS:
    importlib.import_module(module)

UNCHECKED_HASH = (1).to_bytes(4, "little")
# The C++ library's scripts for gdb.
NEVER_USED = {"gcc", "gdb"}
sources = [it for it in pathlib.Path("/usr").rglob("*.py") if not NEVER_USED & set(it.parts)]
assert len(sources) > 500
for source in sources:
    header = pathlib.Path(importlib.util.cache_from_source(source)).read_bytes()[:8]
    assert header == importlib.util.MAGIC_NUMBER + UNCHECKED_HASH, source

user = pwd.getpwuid(1000)
assert (user.pw_name, user.pw_gid, user.pw_dir, user.pw_shell) == (
    "user",
    1000,
    "/home/user",
    "/bin/bash",
)
for host in "localhost", "oncevm":
    assert {found[0] for found in socket.getaddrinfo(host, "http")} == {
        socket.AF_INET,
        socket.AF_INET6,
    }
assert locale.setlocale(locale.LC_ALL, "") == "C.UTF-8"
assert time.tzname == ("UTC", "UTC")
assert zoneinfo.ZoneInfo("Asia/Tokyo").utcoffset(datetime.datetime(2024, 1, 1)).seconds == 9 * 3600
assert ctypes.util.find_library("c") == "libc.so.6"

assert pathlib.Path("/bin").samefile("/usr/bin")
for tool in "bash", "grep", "sed", "find", "tar", "gzip", "ps", "python":
    subprocess.run([tool, "--version"], check=True, stdout=subprocess.DEVNULL)
assert subprocess.getoutput("which awk | awk '{ print $1 }'") == shutil.which("awk")

assert not pathlib.Path("/usr/share/man").exists()
assert [path.name for path in pathlib.Path("/usr/share/doc/bash").iterdir()] == ["copyright"]
assert not pathlib.Path("/etc/resolv.conf").exists()
