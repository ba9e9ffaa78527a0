"""How to reach the service, and what to make of an answer that is no success."""

import contextlib
import ipaddress
import os
import random
import ssl
import time
from collections.abc import Iterator
from typing import Any, TypedDict

import httpx

from . import _responses
from ._errors import Problem, TransportError
from ._routes import Call

_CONNECT_SECONDS = 10.0
_GONE = ("unknown_sandbox", "sandbox_ended")


class ClientOptions(TypedDict, total=False):
    token: str | None
    retry_seconds: float
    timeout_seconds: float | None
    tls: ssl.SSLContext | None


class Service:
    def __init__(
        self,
        url: str | None,
        *,
        token: str | None = None,
        retry_seconds: float = 60,
        timeout_seconds: float | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        address = _address(url or os.environ.get("ONCEVM_URL") or "http://127.0.0.1:7878")
        self.retry_seconds = retry_seconds
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        self.httpx_options: dict[str, Any] = {
            "base_url": address,
            "headers": _authorization(
                os.environ.get("ONCEVM_TOKEN", "") if token is None else token
            ),
            "timeout": httpx.Timeout(timeout_seconds, connect=_CONNECT_SECONDS),
            # The service has the queue, and knows what it can take.
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=20),
            "verify": tls or True,
            # A proxy's loopback is not ours, and it should not see the token.
            "trust_env": not _is_loopback(address.host),
        }

    @contextlib.contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            cause = str(error) or type(error).__name__
            raise TransportError(f"no whole answer from {self.url}: {cause}") from error

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError) as error:
            raise TransportError(f"{self.url} did not answer as oncevm does: {error!r}") from error


class Attempts:
    """The tries at one call. Only a problem that says `retryable` earns another."""

    def __init__(self, service: Service, call: Call[Any]) -> None:
        self._service = service
        self._call = call
        self._deadline = time.monotonic() + service.retry_seconds

    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        call = self._call
        return http.build_request(
            call.method, call.path, params=call.query, headers=call.headers, content=call.body
        )

    def pause_after(self, refusal: httpx.Response) -> float:
        """The seconds to wait before the next try. Raises if there is to be none."""
        if not refusal.headers.get("Content-Type", "").startswith("application/problem+json"):
            status = f"{refusal.status_code} {refusal.reason_phrase}"
            raise TransportError(f"{self._service.url} answered {status}, and not as oncevm does")
        with self._service.parsing():
            problem = _responses.problem(refusal.json())
        asked = refusal.headers.get("Retry-After", "")
        # Clients that were refused together should not return together.
        pause = (int(asked) if asked.isdecimal() else 1) * random.uniform(1, 1.25)
        is_in_time = time.monotonic() + pause < self._deadline
        if problem.retryable and self._call.can_repeat and is_in_time:
            return pause
        raise problem


@contextlib.contextmanager
def unless_gone() -> Iterator[None]:
    """A sandbox that has ended needs no destroying."""
    try:
        yield
    except Problem as problem:
        if problem.code not in _GONE:
            raise


def _address(url: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        address = httpx.URL(url.strip())
        if address.scheme in ("http", "https") and address.host:
            return address
    raise ValueError("the service's URL must be like http://HOST:PORT or https://HOST:PORT")


def _authorization(token: str) -> dict[str, str]:
    # One that was read from a file may have a byte order mark and a line's end.
    token = token.lstrip("\ufeff").strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("the token must be one line of ASCII")
    return {"Authorization": f"Bearer {token}"} if token else {}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
