"""make_channel.py DIR: writes a small conda channel, with packages in both formats."""

import bz2
import hashlib
import io
import json
import pathlib
import subprocess
import sys
import tarfile
import zipfile

PLACEHOLDER = "/build/placeholder"
channel = pathlib.Path(sys.argv[1])
indexes = {it: {"packages": {}, "packages.conda": {}} for it in ("linux-64", "noarch")}


def zstd(data):
    return subprocess.run(["zstd"], input=data, capture_output=True, check=True).stdout


def tarred(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(text), 0o755 if name.startswith("bin/") else 0o644
            archive.addfile(entry, io.BytesIO(text.encode()))
    return buffer.getvalue()


def describe(name, text):
    entry = {"_path": name, "path_type": "hardlink"}
    if PLACEHOLDER in text:
        entry.update(prefix_placeholder=PLACEHOLDER, file_mode="binary" if "\0" in text else "text")
    return entry


def publish(name, version, files, depends=(), subdir="linux-64", is_old=False):
    paths = {"paths_version": 1, "paths": [describe(*it) for it in files.items()]}
    info, stem = {"info/paths.json": json.dumps(paths)}, f"{name}-{version}-0"
    if is_old:
        key, file, data = "packages", f"{stem}.tar.bz2", bz2.compress(tarred(info | files))
    else:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr(f"pkg-{stem}.tar.zst", zstd(tarred(files)))
            archive.writestr(f"info-{stem}.tar.zst", zstd(tarred(info)))
        key, file, data = "packages.conda", f"{stem}.conda", buffer.getvalue()
    (channel / subdir).mkdir(parents=True, exist_ok=True)
    (channel / subdir / file).write_bytes(data)
    record = {"name": name, "version": version, "build": "0", "build_number": 0, "subdir": subdir}
    record.update(depends=list(depends), sha256=hashlib.sha256(data).hexdigest())
    indexes[subdir][key][file] = record | ({"noarch": "python"} if subdir == "noarch" else {})


for release, needs in ("1.0", "python"), ("2.0", "python <3.14"), ("3.0", "__glibc >=2.99"):
    publish("tool", release, {"bin/tool": f"#!{PLACEHOLDER}/bin/python {release}"}, [needs])
for release in "3.13.1", "3.14.0":
    publish("python", release, {"lib/library": f"{PLACEHOLDER}/a:{PLACEHOLDER}\0end"}, is_old=True)
publish("pure", "1.0", {"site-packages/pure.py": "pure"}, ["python"], subdir="noarch")
for subdir, index in indexes.items():
    (channel / subdir / "repodata.json.zst").write_bytes(zstd(json.dumps(index).encode()))
