"""Calls the host functions that this run was granted."""

from __future__ import annotations

# `socket` would take longer to import than many calls do.
import _socket
import json
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

__all__ = ["CallError", "call"]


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
    gateway = _socket.socket()
    try:
        gateway.settimeout(None)
        gateway.connect(("127.0.0.1", int(port)))
        gateway.sendall(request.encode())
        answer = b"".join(iter(lambda: gateway.recv(65_536), b""))
        result = json.loads(answer.partition(b"\r\n\r\n")[2])
    except (OSError, ValueError):
        raise CallError(f"{name}: the connection to the host broke") from None
    finally:
        gateway.close()
    if not answer.startswith(b"HTTP/1.1 200"):
        raise CallError(f"{name}: {result['error']}")
    return result
