"""Times downloads from a server on the host's loopback, and uploads to it, in the guest."""

import socket
import time

buffer = bytearray(1 << 18)


def seconds(port: int, request: bytes, expected_bytes: int) -> float:
    started = time.perf_counter()
    with socket.socket() as server:
        server.connect(("127.0.0.1", port))
        server.sendall(request)
        if sum(iter(lambda: server.recv_into(buffer), 0)) <= expected_bytes:
            raise OSError("the answer was cut short")
    return time.perf_counter() - started


def handler(inputs: list[int]) -> list[list[float]]:
    port, size, rounds = inputs
    upload = f"PUT / HTTP/1.0\r\nContent-Length: {size}\r\n\r\n".encode() + b"x" * size
    kinds = (b"GET / HTTP/1.0\r\n\r\n", size), (upload, 0)
    return [[seconds(port, *kind) for _ in range(rounds + 1)] for kind in kinds]
