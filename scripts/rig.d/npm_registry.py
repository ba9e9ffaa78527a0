"""npm_registry.py DIR COMMAND...: runs a command with a registry of DIR's tarballs on loopback."""

import base64
import hashlib
import json
import os
import subprocess
import sys
import tarfile
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

pages: dict[str, bytes] = {}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        page = pages.get(urllib.parse.unquote(self.path), b"")
        self.send_response(200 if page else 404)
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def publish(tarball: Path, address: str) -> None:
    with tarfile.open(tarball) as archive:
        entry = next(it for it in archive if it.name.split("/")[1:] == ["package.json"])
        manifest = json.load(archive.extractfile(entry) or sys.exit(f"{tarball} is damaged"))
    name, version, data = manifest["name"], manifest["version"], tarball.read_bytes()
    path = f"/{name}/-/{name.rpartition('/')[2]}-{version}.tgz"
    integrity = f"sha512-{base64.b64encode(hashlib.sha512(data).digest()).decode()}"
    versions = json.loads(pages.get(f"/{name}", b"{}")).get("versions", {})
    versions[version] = {**manifest, "dist": {"tarball": address + path, "integrity": integrity}}
    document = {"name": name, "versions": versions, "dist-tags": {"latest": version}}
    pages.update({path: data, f"/{name}": json.dumps(document).encode()})


def main() -> int:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    address = f"http://127.0.0.1:{server.server_port}"
    for tarball in sorted(Path(sys.argv[1]).glob("*.tgz")):
        publish(tarball, address)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return subprocess.call(sys.argv[2:], env={**os.environ, "npm_config_registry": address})


sys.exit(main())
