"""The real service on loopback, and a network on which nothing else can be reached."""

import contextlib
import os
import re
import select
import socket
import socketserver
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")

DOMAIN = "e2b.test"
# In seconds. The SDKs' own limits are too short for a guest whose kernel is emulated.
LONG_TIMEOUT = 600


def wait_for(condition: Callable[[], T]) -> T:
    deadline = time.monotonic() + LONG_TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


@contextlib.contextmanager
def serving(directory: Path, settings: Sequence[str]) -> Iterator[int]:
    """Yields the port of a service with these lines as its configuration."""
    config, log = directory / "oncevm.toml", directory / "log"
    # The rig's default has room for two sandboxes of a tenant, though they touch little memory.
    roomy = ["executor.memory_mib = 16_384"]
    config.write_text("\n".join([*roomy, *settings]))
    command = [os.environ["ONCEVM_BINARY"], "serve", "--listen=127.0.0.1:0", f"--config={config}"]
    env = {name: it for name, it in os.environ.items() if not name.startswith("OTEL_")}
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr, env=env) as server:
        try:
            wait_for(lambda: server.poll() is not None or ": ready\n" in log.read_text())
            address = re.search(r"://127\.0\.0\.1:(\d+)", log.read_text())
            assert server.poll() is None and address, log.read_text()
            yield int(address[1])
            assert server.poll() is None and "panicked" not in log.read_text(), log.read_text()
        finally:
            server.kill()


@contextlib.contextmanager
def listening(handler: Callable[..., socketserver.BaseRequestHandler]) -> Iterator[int]:
    """Yields the port of a server on loopback."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


class Tunnel(socketserver.StreamRequestHandler):
    """A proxy that takes the names below DOMAIN to loopback, and refuses all else."""

    rbufsize = 0

    def handle(self) -> None:
        request = self.rfile.readline().decode()
        while self.rfile.readline().strip():
            pass
        target = re.match(rf"CONNECT [\w-]+\.{re.escape(DOMAIN)}:(\d+) ", request)
        if not target:
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            return
        address = ("127.0.0.1", int(target[1]))
        with contextlib.suppress(ConnectionError), socket.create_connection(address) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {server: self.connection, self.connection: server}
            while True:
                for source in select.select(list(peers), [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    peers[source].sendall(data)


@contextlib.contextmanager
def closed_network() -> Iterator[None]:
    """Gives DOMAIN to loopback, and keeps a client that falls back on E2B's own from leaving.

    Recent SDKs connect from native code, which obeys the proxy variables. Older ones ignore
    those, and use Python's resolver.
    """
    resolve = socket.getaddrinfo

    def resolve_locally(host: str | bytes | None, *args: Any, **options: Any) -> Any:
        name = host.decode() if isinstance(host, bytes) else host or "localhost"
        if name not in ("127.0.0.1", "localhost") and not name.endswith(f".{DOMAIN}"):
            raise socket.gaierror(socket.EAI_NONAME, f"tests may not reach {name}")
        return resolve("127.0.0.1", *args, **options)

    with listening(Tunnel) as port, mock.patch("socket.getaddrinfo", resolve_locally):
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("E2B_") and not name.lower().endswith("_proxy")
        }
        env["http_proxy"] = env["https_proxy"] = f"http://127.0.0.1:{port}"
        env["no_proxy"] = "127.0.0.1,localhost"
        with mock.patch.dict(os.environ, env, clear=True):
            yield


def variables(url: str, key: str = "e2b_0") -> dict[str, str]:
    """All that a user sets to point the SDKs at a service."""
    return {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": key}
