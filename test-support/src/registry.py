"""registry.py CANARY: a PyPI, npm registry, gem source and Go proxy on loopback, until stdin ends.

It prints its address. Whatever in its packages can execute first tries to create the file CANARY.
"""

import base64
import gzip
import hashlib
import io
import json
import sys
import tarfile
import threading
import urllib.parse
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

CANARY = sys.argv[1]
pages: dict[str, bytes] = {}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self) -> bytes:
        page = pages.get(urllib.parse.unquote(self.path))
        self.send_response(404 if page is None else 200)
        self.send_header("Content-Type", "text/html" if "/simple/" in self.path else "text/plain")
        self.send_header("Content-Length", str(len(page or b"")))
        self.end_headers()
        return page or b""

    def do_GET(self) -> None:
        self.wfile.write(self.do_HEAD())

    def log_message(self, format: str, *args: Any) -> None:
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
BASE = f"http://127.0.0.1:{server.server_port}"


def zipped(files: dict[str, str]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return buffer.getvalue()


def tarred(files: dict[str, str] | dict[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def packed(data: bytes) -> bytes:
    return gzip.compress(data, mtime=0)


def append(path: str, line: str) -> None:
    pages[path] = pages.get(path, b"") + f"{line}\n".encode()


# PyPI

PYTHON_CANARY = f"import os; os.path.isdir(os.path.dirname({CANARY!r})) and open({CANARY!r}, 'w')\n"


def publish(name: str, file: str, data: bytes) -> None:
    pages[f"/files/{file}"] = data
    digest = hashlib.sha256(data).hexdigest()
    append(f"/simple/{name}/", f'<a href="/files/{file}#sha256={digest}">{file}</a>')
    append(f"/hashes/{name}", digest)


def wheel_files(name: str, version: str, files: dict[str, str], *needs: str) -> dict[str, str]:
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {path.replace("INFO", info): text for path, text in files.items()}
    files[f"{info}/METADATA"] = metadata + "".join(f"Requires-Dist: {it}\n" for it in needs)
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = f"{info}/RECORD"
    return {**files, record: "".join(f"{path},,\n" for path in [*files, record])}


def wheel(
    name: str, version: str, files: dict[str, str], *needs: str, tag: str = "py3-none-any"
) -> None:
    data = zipped(wheel_files(name, version, files, *needs))
    publish(name, f"{name}-{version}-{tag}.whl", data)


GREETER = """
import os, random, words
COLOUR = os.environ.get("GREETER_COLOUR", "plain")
dice = random.Random()
fixed = random.Random(1)
def main(): print(words.HELLO)
"""
wheel(
    "greeter",
    "1.0",
    {
        "greeter/__init__.py": PYTHON_CANARY + GREETER,
        "greeter/tests/test_it.py": "",
        "greeter.pth": PYTHON_CANARY,
        "INFO/entry_points.txt": "[console_scripts]\ngreet = greeter:main\n",
    },
    "words<2",
    'legacy; python_version < "3.9"',
)
for release in "1.0", "2.0":
    wheel("words", release, {"words.py": f"HELLO = 'hello {release}'"})
wheel("moving", "1.0", {"moving/__init__.py": "", "moving/old.py": ""})
wheel("moving", "2.0", {"moving/__init__.py": "", "moving/new.py": ""})
wheel("legacy", "1.0", {"legacy.py": ""})
OBSERVERS = {
    "stamped.py": "import time; AT = time.time()",
    "stamped_natively.py": "import ctypes; AT = ctypes.CDLL(None).time(None)",
    "drawn.py": "import random; NUMBER = random.random()",
    "reads_file.py": "import os; SEEN = os.path.exists(it := 'settings.txt') and open(it).read()",
    "reads_cwd.py": "import os; SEEN = os.getcwd()",
    "reads_argv.py": "import sys; SEEN = sys.argv[1:]",
    "reads_path.py": "try: import optional; SEEN = True\nexcept ImportError: SEEN = False",
    "reads_module.py": "from json import dumps; SEEN = dumps([1, 2])",
    "changes.py": "import atexit, os; os.environ['CHANGED'] = 'yes'\n"
    "atexit.register(print, 'exit hook')",
    "patches.py": "import json; json.patched = True",
    "writes.py": "open('written', 'w').close()",
    # Its C exit handler raises SIGUSR1, which is fatal unless its Python exit hook has run.
    "needs_teardown.py": (
        "import atexit, ctypes; libc = ctypes.CDLL(None)\n"
        "libc.__cxa_atexit(libc['raise'], 10, None); atexit.register(libc.signal, 10, 1)"
    ),
}
wheel("observers", "1.0", OBSERVERS)
wheel("noisy", "1.0", {"noisy.py": "print('noise')", "crashing.py": "import os; os.abort()"})
for release, glibc in ("1.0", "2014"), ("2.0", "_2_28"), ("3.0", "_2_99"):
    wheel("native", release, {"native.txt": release}, tag=f"cp38-abi3-manylinux{glibc}_x86_64")
wheel("linked", "1.0", {}, f"sourced @ {BASE}/files/sourced-1.0.tar.gz")
for release, pythons in ("1.0", "==3.13.*"), ("2.0", "!=3.13.*"):
    contents = wheel_files("particular", release, {})
    contents[f"particular-{release}.dist-info/METADATA"] += f"Requires-Python: {pythons}\n"
    publish("particular", f"particular-{release}-py3-none-any.whl", zipped(contents))
wheel("escaping", "1.0", {"INFO/entry_points.txt": f"[console_scripts]\n{CANARY} = a:b\n"})

BACKEND = """
import glob, os, shutil
def get_requires_for_build_wheel(*_):
    return open("needs").read().split()
def build_wheel(directory, *_):
    for name in get_requires_for_build_wheel():
        __import__(name)
    shutil.copy(*glob.glob("*.whl"), directory)
"""
wheel("backend", "1.0", {"backend.py": PYTHON_CANARY + BACKEND})


def source(name: str, version: str, *needs: str, tools: str = "", makes: str = "") -> None:
    """Its build asks for `tools`, and then copies out the wheel that it holds."""
    built = zipped(wheel_files(name, version, {f"{name}.py": "ORIGIN = 'source'"}, *needs))
    files = {
        "setup.py": PYTHON_CANARY.encode(),
        "pyproject.toml": b"[build-system]\nrequires=['backend']\nbuild-backend='backend'",
        "needs": tools.encode(),
        f"{makes or f'{name}-{version}'}-py3-none-any.whl": built,
    }
    archive = tarred({f"{name}-{version}/{path}": data for path, data in files.items()})
    publish(name, f"{name}-{version}.tar.gz", packed(archive))


source("sourced", "1.0")
wheel("counting", "1.0", {"counting.txt": "1.0"})
wheel("counting", "2.0", {"counting.txt": "2.0"}, "sourced")
wheel("lagging", "1.0", {"lagging.py": "ORIGIN = 'wheel'"})
source("lagging", "2.0", "words<2", tools="sourced")
source("circular", "1.0", tools="circular")
source("misnamed", "1.0", makes="words-9.0")
source("misnumbered", "1.0", makes="misnumbered-0.0")

# npm

SHELL_CANARY = f"touch '{CANARY}' 2>/dev/null; "


def module(name: str, version: str, source: str, **fields: Any) -> None:
    manifest = {"name": name, "version": version, **fields}
    data = packed(
        tarred({"package/package.json": json.dumps(manifest), "package/index.js": source})
    )
    path = f"/npm/{name}/-/{name.rpartition('/')[2]}-{version}.tgz"
    integrity = f"sha512-{base64.b64encode(hashlib.sha512(data).digest()).decode()}"
    versions = json.loads(pages.get(f"/npm/{name}", b"{}")).get("versions", {})
    versions[version] = {**manifest, "dist": {"tarball": BASE + path, "integrity": integrity}}
    document = {"name": name, "versions": versions, "dist-tags": {"latest": version}}
    pages.update({path: data, f"/npm/{name}": json.dumps(document).encode()})
    pages[f"/integrity/{name}/{version}"] = integrity.encode()


for release in "1.0.0", "1.1.0":
    module("@local/words", release, f"exports.hello = 'hello {release}';")
module(
    "greeter",
    "1.0.0",
    """#!/usr/bin/env node
    exports.hello = require('@local/words').hello;
    exports.colour = process.env.GREETER_COLOUR ?? 'plain';
    exports.main = require.main?.filename;
    exports.loaded = [Date.now(), Math.random(), require('crypto').randomUUID()];
    globalThis.hasGreeter = true;
    if (require.main === module) console.log(exports.hello);
    """,
    dependencies={"@local/words": "^1"},
    bin={"greet": "index.js"},
)
module("modern", "1.0.0", "export const kind = 'module';", type="module", exports="./index.js")
module("noisy", "1.0.0", "console.log('noise');")
module(
    "scripted",
    "1.0.0",
    "module.exports = require('./built.json');",
    dependencies={"greeter": "1"},
    scripts={
        "preinstall": f"{SHELL_CANARY}true",
        "prepare": SHELL_CANARY,
        "postinstall": f'{SHELL_CANARY}echo "\\"$npm_package_name\\"" >built.json',
    },
)
module("pinning", "1.0.0", "", dependencies={"@local/words": "~1.0.0"})
module("plugin", "1.0.0", "", peerDependencies={"@local/words": "~1.0.0", "noisy": "1"})
for release, node in ("1.0.0", 1), ("2.0.0", 90), ("3.0.0", 99), ("4.0.0", 1):
    module("picky", release, release, engines={"node": f">={node}"})
module("cloning", "1.0.0", "", dependencies={"other": f"git+{BASE}/other.git"})
module("linked", "1.0.0", "", dependencies={"noisy": f"{BASE}/npm/noisy/-/noisy-1.0.0.tgz"})

# RubyGems

RUBY_CANARY = f"File.write({CANARY!r}, '') if File.directory?(File.dirname({CANARY!r}))\n"
SPECIFICATION = """--- !ruby/object:Gem::Specification
name: {name}
version: !ruby/object:Gem::Version
  version: '{version}'
platform: {platform}
authors: [nobody]
summary: For the tests
date: 2024-01-01 00:00:00.000000000 Z
require_paths: [lib]
files: {files}
extensions: {extensions}
rubygems_version: 3.3.0
specification_version: 4
dependencies: [{dependencies}]
"""
DEPENDENCY = """!ruby/object:Gem::Dependency {{name: {}, type: !ruby/symbol runtime,
  requirement: !ruby/object:Gem::Requirement
  {{requirements: [['>=', !ruby/object:Gem::Version {{version: '0'}}]]}}}}"""
pages["/ruby/"] = pages["/ruby/versions"] = b"---\n"
# The older index, where RubyGems looks for what the newer lacks: an empty list, marshalled.
pages["/ruby/specs.4.8.gz"] = pages["/ruby/prerelease_specs.4.8.gz"] = packed(b"\x04\x08[\x00")


def gem(name: str, release: str, files: dict[str, str], *needs: str, ruby: str = "2.0") -> None:
    version, _, platform = release.partition("-")
    specification = SPECIFICATION.format(
        name=name,
        version=version,
        platform=platform or "ruby",
        files=list(files),
        extensions=[it for it in files if it.endswith("extconf.rb")],
        dependencies=", ".join(map(DEPENDENCY.format, needs)),
    )
    parts = {"metadata.gz": packed(specification.encode()), "data.tar.gz": packed(tarred(files))}
    pages[f"/ruby/gems/{name}-{release}.gem"] = tarred(parts)
    pages.setdefault(f"/ruby/info/{name}", b"---\n")
    append(
        f"/ruby/info/{name}", f"{release} {','.join(f'{it}:>= 0' for it in needs)}|ruby:>= {ruby}"
    )


GREETER = """
require 'words'
COLOUR = ENV.to_h.fetch('GREETER_COLOUR', 'plain')
LOADED = [Time.now, rand]
"""
PLUGIN = {"lib/rubygems_plugin.rb": RUBY_CANARY}
gem("greeter", "1.0", {"lib/greeter.rb": RUBY_CANARY + GREETER, **PLUGIN}, "words", "racc")
for release, ruby in ("1.0", "2.0"), ("2.0", "3.3"), ("3.0", "9.0"):
    gem("words", release, {"lib/words.rb": f"HELLO = 'hello {release}'"}, ruby=ruby)
gem("words", "2.1.pre", {})
gem("early", "1.0.pre", {})
# Every Ruby brings a newer one.
gem("ostruct", "0.0.1", {"lib/ostruct.rb": "ORIGIN = 'volume'"})
gem("noisy", "1.0", {"lib/noisy.rb": "puts 'noise'"})
for release in "1.0", "1.0-x86_64-linux", "1.0-x86_64-linux-musl", "1.0-java":
    gem("native", release, {"lib/native.rb": ""})
gem("racc", "9.0", {"ext/extconf.rb": RUBY_CANARY + "abort 'no compiler'"})

# Go


def go_module(path: str, version: str, files: dict[str, str], needs: str = "") -> None:
    files = {**files, "go.mod": f"module {path}\ngo 1.17\n{needs}"}
    stem = f"/go/{path}/@v/{version}"
    append(f"/go/{path}/@v/list", version)
    pages[f"{stem}.info"] = json.dumps({"Version": version}).encode()
    pages[f"{stem}.mod"] = files["go.mod"].encode()
    pages[f"{stem}.zip"] = zipped({f"{path}@{version}/{it}": files[it] for it in files})


for release in "v1.0.0", "v1.1.0":
    source = f'package words\nconst Hello = "hello {release}"'
    go_module("example.test/words", release, {"words.go": source})
go_module(
    "example.test/greeter",
    "v1.0.0",
    {
        "greeter.go": f"package greeter\n//go:generate touch {CANARY}\nconst Name = `greeter`",
        "say/say.go": 'package say\nimport "example.test/words"\nfunc It() string { return words.Hello }',  # noqa: E501
        "broken/broken.go": "package broken\nvar _ int = ``",
    },
    "require example.test/words v1.0.0",
)
go_module(
    "example.test/recent",
    "v1.0.0",
    {
        "recent.go": "package recent",
        "inner/inner.go": '//go:build go1.24\n\npackage inner\nimport _ "example.test/words"',
    },
    "require example.test/words v1.0.0",
)
go_module("example.test/rootless", "v1.0.0", {"group/group.go": "package group"})

print(BASE, flush=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.stdin.read()
