"""Times host calls, and downloads through the proxy, in the guest."""

import socket
import time
from collections.abc import Callable

import oncevm

buffer = bytearray(1 << 18)


def download(server: str) -> None:
    with socket.socket() as proxy:
        proxy.connect(("127.0.0.1", 7879))
        proxy.sendall(f"CONNECT {server} HTTP/1.1\r\n\r\nGET / HTTP/1.0\r\n\r\n".encode())
        if sum(iter(lambda: proxy.recv_into(buffer), 0)) < 1 << 20:
            raise OSError("the download was cut short")


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def handler(server: str) -> list[list[float]]:
    calls = [seconds(lambda: oncevm.call("echo", {"n": 1})) for _ in range(51)]
    return [calls, [seconds(lambda: download(server)) for _ in range(4)]]
