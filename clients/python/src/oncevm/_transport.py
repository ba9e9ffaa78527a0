"""The blocking and the asyncio transport."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

import httpx

from ._errors import Problem
from ._responses import EventReader
from ._routes import Call, as_events
from ._service import Retries, Service

T = TypeVar("T")


def _events_in(chunk: bytes, reader: EventReader[T], service: Service) -> Iterator[T]:
    with service.parsing():
        events = reader.feed(chunk)
    for event in events:
        if isinstance(event, Problem):
            raise event
        yield event


class Transport:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.http = httpx.Client(**service.httpx_options)

    def send(self, call: Call[T]) -> T:
        with self.chunks(call) as chunks:
            body = b"".join(chunks)
        with self.service.parsing():
            return call.parse(body)

    @contextlib.contextmanager
    def chunks(self, call: Call[Any]) -> Iterator[Iterator[bytes]]:
        def read() -> Iterator[bytes]:
            with self.service.translate_errors():
                yield from response.iter_bytes()

        with contextlib.closing(self._open(call)) as response:
            yield read()

    @contextlib.contextmanager
    def events(self, call: Call[Any], parse: Callable[[Any], T | None]) -> Iterator[Iterator[T]]:
        def read() -> Iterator[T]:
            reader = EventReader(parse)
            for chunk in chunks:
                yield from _events_in(chunk, reader, self.service)
            with self.service.parsing():
                reader.finish()

        with self.chunks(as_events(call)) as chunks:
            yield read()

    def _open(self, call: Call[Any]) -> httpx.Response:
        retries = Retries(self.service, call)
        while True:
            with self.service.translate_errors():
                try:
                    response = self.http.send(retries.request(self.http), stream=True)
                except httpx.ConnectError as error:
                    time.sleep(retries.delay_after_refusal(error))
                    continue
                if response.is_success:
                    return response
                with contextlib.closing(response):
                    response.read()
            time.sleep(retries.delay_after(response))


class AsyncTransport:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.http = httpx.AsyncClient(**service.httpx_options)

    async def send(self, call: Call[T]) -> T:
        async with self.chunks(call) as chunks:
            body = b"".join([chunk async for chunk in chunks])
        with self.service.parsing():
            return call.parse(body)

    @contextlib.asynccontextmanager
    async def chunks(self, call: Call[Any]) -> AsyncIterator[AsyncIterator[bytes]]:
        async def read() -> AsyncIterator[bytes]:
            with self.service.translate_errors():
                async for chunk in response.aiter_bytes():
                    yield chunk

        async with contextlib.aclosing(await self._open(call)) as response:
            yield read()

    @contextlib.asynccontextmanager
    async def events(
        self, call: Call[Any], parse: Callable[[Any], T | None]
    ) -> AsyncIterator[AsyncIterator[T]]:
        async def read() -> AsyncIterator[T]:
            reader = EventReader(parse)
            async for chunk in chunks:
                for event in _events_in(chunk, reader, self.service):
                    yield event
            with self.service.parsing():
                reader.finish()

        async with self.chunks(as_events(call)) as chunks:
            yield read()

    async def _open(self, call: Call[Any]) -> httpx.Response:
        retries = Retries(self.service, call)
        while True:
            with self.service.translate_errors():
                try:
                    response = await self.http.send(retries.request(self.http), stream=True)
                except httpx.ConnectError as error:
                    await asyncio.sleep(retries.delay_after_refusal(error))
                    continue
                if response.is_success:
                    return response
                async with contextlib.aclosing(response):
                    await response.aread()
            await asyncio.sleep(retries.delay_after(response))
