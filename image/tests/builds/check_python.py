"""Runs inside a built-in Python root, and fails if anything that programs expect is missing."""

import ctypes.util
import datetime
import importlib
import locale
import pathlib
import pwd
import shutil
import socket
import ssl
import subprocess
import sys
import sysconfig
import time
import zoneinfo

OTHER_SYSTEMS = {
    "_aix_support",
    "_android_support",
    "_apple_support",
    "_ios_support",
    "_msi",
    "_overlapped",
    "_scproxy",
    "_winapi",
    "_wmi",
    "msilib",
    "msvcrt",
    "nt",
    "winreg",
    "winsound",
}
APPLICATIONS = {"antigravity", "idlelib", "this", "turtledemo"}
# conda-forge leaves these out. `dbm` works without them.
OPTIONAL = {"_dbm", "_gdbm"} if sys.prefix == "/opt/conda" else set()
for module in sys.stdlib_module_names - OTHER_SYSTEMS - APPLICATIONS - OPTIONAL:
    importlib.import_module(module)
for module in "IPython", "matplotlib_inline", "oncevm":
    assert importlib.util.find_spec(module), module
for library in "GL.so.1", "glib-2.0.so.0", "gomp.so.1", "gthread-2.0.so.0", "stdc++.so.6":
    ctypes.CDLL(f"lib{library}")
assert ssl.create_default_context().cert_store_stats()["x509_ca"] > 100

UNCHECKED_HASH = (1).to_bytes(4, "little")
# The C++ library's scripts for gdb.
NEVER_USED = {"gcc", "gdb"}
sources = [
    source
    for root in ("/usr", sysconfig.get_path("stdlib"))
    for source in pathlib.Path(root).rglob("*.py")
    if not NEVER_USED & set(source.parts) and not source.name.startswith("test_")
]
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
version = f"{sys.version_info.major}.{sys.version_info.minor}"
for python in "python", "python3", "/usr/bin/python3":
    assert subprocess.getoutput(f"{python} --version").startswith(f"Python {version}.")
assert subprocess.getoutput("pip --version").endswith(f"(python {version})")
assert subprocess.getstatusoutput("pip install -qU ipython") == (0, "")
assert subprocess.getoutput("which awk | awk '{ print $1 }'") == shutil.which("awk")

assert not pathlib.Path("/usr/share/man").exists()
assert [path.name for path in pathlib.Path("/usr/share/doc/bash").iterdir()] == ["copyright"]
assert pathlib.Path("/etc/resolv.conf").read_text() == "nameserver 127.0.0.53\n"
