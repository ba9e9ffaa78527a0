"""One connection to Chromium's DevTools: JSON in WebSocket frames, on loopback."""

import json
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from typing import Any

PORT = 9222
FINAL, TEXT, CLOSE, OPCODE = 0x80, 1, 8, 0x0F
MASKED = 0x80

Message = dict[str, Any]


class BrowserError(Exception):
    """The browser refused a command, or a page or a script failed."""


def new_tab(timeout: float) -> "Connection":
    with socket.create_connection(("127.0.0.1", PORT), timeout) as server:
        server.sendall(b"PUT /json/new HTTP/1.1\r\nHost: localhost\r\n\r\n")
        answer = b""
        while not answer.rstrip().endswith(b"}"):
            if not (more := server.recv(65_536)):
                raise BrowserError("the browser did not open a tab")
            answer += more
    return Connection(json.loads(answer.partition(b"\r\n\r\n")[2])["id"], timeout)


class Connection:
    def __init__(self, target: str, timeout: float) -> None:
        self.target, self.timeout = target, timeout
        self.events: deque[Message] = deque(maxlen=1000)
        self.last_id = 0
        self.unread = bytearray()
        self.socket = socket.create_connection(("127.0.0.1", PORT), timeout)
        self.socket.sendall(
            f"GET /devtools/page/{target} HTTP/1.1\r\nHost: localhost\r\n"
            "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
            f"Sec-WebSocket-Key: {'A' * 22}==\r\n\r\n".encode()
        )
        deadline = time.monotonic() + timeout
        while (end := self.unread.find(b"\r\n\r\n")) < 0:
            self.fill(deadline)
        del self.unread[: end + 4]

    def send(self, method: str, parameters: Message) -> Message:
        self.last_id += 1
        text = json.dumps({"id": self.last_id, "method": method, "params": parameters}).encode()
        size = len(text)
        if size < 126:
            length = bytes([MASKED | size])
        elif size < 1 << 16:
            length = struct.pack(">BH", MASKED | 126, size)
        else:
            length = struct.pack(">BQ", MASKED | 127, size)
        # A mask of zeros changes nothing.
        self.socket.sendall(bytes([FINAL | TEXT]) + length + bytes(4) + text)
        answer = self.wait(lambda message: message.get("id") == self.last_id)
        if "error" in answer:
            raise BrowserError(f"{method}: {answer['error']['message']}")
        result: Message = answer["result"]
        return result

    def wait(self, is_it: Callable[[Message], bool]) -> Message:
        """Returns the first such message, which may be an event that has come already."""
        deadline = time.monotonic() + self.timeout
        for message in self.events:
            if is_it(message):
                return message
        while not is_it(message := json.loads(self.read_message(deadline))):
            if "method" in message:
                self.events.append(message)
        return message

    def read_message(self, deadline: float) -> bytes:
        text = b""
        while True:
            while len(self.unread) < 2:
                self.fill(deadline)
            flags, size = self.unread[:2]
            start = {126: 4, 127: 10}.get(size, 2)
            while len(self.unread) < start:
                self.fill(deadline)
            end = start + (int.from_bytes(self.unread[2:start]) if start > 2 else size)
            while len(self.unread) < end:
                self.fill(deadline)
            text += self.unread[start:end]
            del self.unread[:end]
            if flags & OPCODE == CLOSE:
                raise BrowserError("the page is closed")
            if flags & FINAL:
                return text

    def fill(self, deadline: float) -> None:
        self.socket.settimeout(max(deadline - time.monotonic(), 0.001))
        try:
            more = self.socket.recv(1 << 16)
        except TimeoutError:
            raise TimeoutError(f"the browser did not answer within {self.timeout} s") from None
        if not more:
            raise BrowserError("the page is closed")
        self.unread += more
