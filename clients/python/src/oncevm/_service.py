"""Connection settings, error handling and retries."""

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
_FIRST_RECONNECT_SECONDS = 0.05
_MAX_RECONNECT_SECONDS = 1.0
_ENDED_CODES = ("unknown_sandbox", "sandbox_ended")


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
            # No limit here: the service queues requests and rejects overload.
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=20),
            "verify": tls or True,
            # Bypass proxies for loopback: a proxy cannot reach it, and should not see the token.
            "trust_env": not _is_loopback(address.host),
        }

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            cause = str(error) or type(error).__name__
            raise TransportError(f"no complete response from {self.url}: {cause}") from error

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError) as error:
            raise TransportError(f"{self.url} sent an invalid response: {error!r}") from error


class Retries:
    """The retry policy of one call. Only what is known to have had no effect is retried."""

    def __init__(self, service: Service, call: Call[Any]) -> None:
        self._service = service
        self._call = call
        self._deadline = time.monotonic() + service.retry_seconds
        self._reconnect_seconds = _FIRST_RECONNECT_SECONDS

    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        call = self._call
        return http.build_request(
            call.method, call.path, params=call.query, headers=call.headers, content=call.body
        )

    def delay_after(self, response: httpx.Response) -> float:
        """Returns the seconds to wait before a retry, or raises if the call is not retried."""
        if not response.headers.get("Content-Type", "").startswith("application/problem+json"):
            status = f"{response.status_code} {response.reason_phrase}"
            raise TransportError(f"{self._service.url} sent {status} without problem details")
        with self._service.parsing():
            problem = _responses.problem(response.json())
        retry_after = response.headers.get("Retry-After", "")
        # Add jitter, so that clients that were rejected together do not retry together.
        delay = (int(retry_after) if retry_after.isdecimal() else 1) * random.uniform(1, 1.25)
        is_in_time = time.monotonic() + delay < self._deadline
        if problem.retryable and self._call.can_retry and is_in_time:
            return delay
        raise problem

    def delay_after_refusal(self, error: httpx.ConnectError) -> float:
        """The same for a connection that failed. A service that restarts refuses it for a while."""
        delay = self._reconnect_seconds * random.uniform(1, 1.25)
        self._reconnect_seconds = min(2 * self._reconnect_seconds, _MAX_RECONNECT_SECONDS)
        if _was_refused(error) and time.monotonic() + delay < self._deadline:
            return delay
        raise error


def guest_response(service: Service, response: httpx.Response) -> httpx.Response:
    """Raises unless a sandbox's server gave it. The service marks those with its policy."""
    if "Content-Security-Policy" in response.headers:
        return response
    with service.parsing():
        problem = _responses.problem(response.json())
    raise problem


@contextlib.contextmanager
def ignore_ended_sandbox() -> Iterator[None]:
    """Suppresses the problems that say that a sandbox no longer exists."""
    try:
        yield
    except Problem as problem:
        if problem.code not in _ENDED_CODES:
            raise


def _was_refused(error: BaseException | None) -> bool:
    """An unknown name or a bad certificate is a `ConnectError` too, and waiting does not fix it."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_was_refused, error.exceptions))
    return error is not None and (
        isinstance(error, ConnectionRefusedError)
        or _was_refused(error.__cause__ or error.__context__)
    )


def _address(url: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        address = httpx.URL(url.strip())
        if address.scheme in ("http", "https") and address.host:
            return address
    raise ValueError("the service's URL must be like http://HOST:PORT or https://HOST:PORT")


def _authorization(token: str) -> dict[str, str]:
    # A token that was read from a file may have a byte order mark and a newline.
    token = token.lstrip("\ufeff").strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("the token must be one line of ASCII")
    return {"Authorization": f"Bearer {token}"} if token else {}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
