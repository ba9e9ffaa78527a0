"""Calls the host functions that this run was granted."""

from __future__ import annotations

# `socket` would take longer to import than many calls do.
import _socket
import atexit
import json
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

__all__ = ["CallError", "call"]

_GATEWAY_PORT = "7879"
# The agent's socket for short calls. It stays open between them, and costs far less than TCP.
_CALLS = "\0oncevm-calls"
_MAX_SHORT_BYTES = 16_384
_idle: list[_socket.socket] = []


class CallError(Exception):
    """The call was refused, or the function failed."""


def call(name: str, arguments: Any = None) -> Any:
    """Calls the function with any JSON value, and returns its result."""
    port = os.environ.get("ONCEVM_GATEWAY", "").rpartition(":")[2]
    if not port:
        raise CallError(f"{name}: this run has no grants")
    if not (name.isascii() and name.translate(dict.fromkeys(b"-_.")).isalnum()):
        raise CallError(f"{name!r} is not a function's name")
    body = json.dumps(arguments, allow_nan=False)
    request = f"POST /call/{name} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    try:
        head, answer = _exchange(request.encode(), port)
        result = json.loads(answer)
    except (OSError, ValueError):
        raise CallError(f"{name}: the connection to the host broke") from None
    if not head.startswith(b"HTTP/1.1 200"):
        raise CallError(f"{name}: {result['error']}")
    return result


def _exchange(request: bytes, port: str) -> tuple[bytes, bytearray]:
    """Returns the answer's head and body."""
    is_short = port == _GATEWAY_PORT and len(request) <= _MAX_SHORT_BYTES
    gateway = _take_idle() if is_short else None
    try:
        if not gateway:
            unix = _socket.AF_UNIX, _socket.SOCK_SEQPACKET
            gateway = _socket.socket(*unix) if is_short else _socket.socket()
            gateway.settimeout(None)
            gateway.connect(_CALLS if is_short else ("127.0.0.1", int(port)))
        gateway.sendall(request)
        answer = bytearray()
        while (end := answer.find(b"\r\n\r\n")) < 0:
            answer += _receive(gateway)
        head, body = bytes(answer[:end]), answer[end + 4 :]
        length = int(head.lower().partition(b"\r\ncontent-length:")[2].partition(b"\r")[0])
        while len(body) < length:
            body += _receive(gateway)
        if is_short and not _idle:
            _idle.append(gateway)
            gateway = None
        return head, body
    finally:
        if gateway:
            gateway.close()


def _receive(gateway: _socket.socket) -> bytes:
    if data := gateway.recv(65_536):
        return data
    raise ConnectionResetError


def _take_idle() -> _socket.socket | None:
    try:
        return _idle.pop()
    except IndexError:
        return None


@atexit.register
def _close_idle() -> None:
    while gateway := _take_idle():
        gateway.close()


os.register_at_fork(after_in_child=_close_idle)
