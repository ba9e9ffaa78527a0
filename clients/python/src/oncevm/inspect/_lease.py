"""Keeps a sample's sandbox alive. If this process dies, the service soon ends the sandbox."""

import asyncio
import logging
from typing import Self

import anyio

from .._asynchronous import AsyncClient, AsyncSandbox
from .._errors import Error, Problem
from ._config import OncevmConfig, machine

_DESTROY_SECONDS = 30
_RENEWALS_PER_TERM = 4

_logger = logging.getLogger(__name__)


class Lease:
    def __init__(self, client: AsyncClient, sandbox: AsyncSandbox) -> None:
        self.sandbox = sandbox
        self._client = client
        self._renewing = asyncio.create_task(self._renew())

    @classmethod
    async def start(cls, config: OncevmConfig, labels: dict[str, str]) -> Self:
        client = AsyncClient()
        try:
            return cls(client, await _start_when_there_is_room(client, config, labels))
        except BaseException:
            with anyio.CancelScope(shield=True):
                await client.close()
            raise

    async def end(self, *, destroy: bool) -> None:
        """Works in a cancelled task too."""
        self._renewing.cancel()
        with anyio.CancelScope(shield=True):
            try:
                if destroy:
                    with anyio.fail_after(_DESTROY_SECONDS):
                        await self.sandbox.destroy()
            except (Error, TimeoutError) as error:
                # The sample's result is worth more than an error about this.
                _logger.warning("sandbox %s is left to expire: %r", self.sandbox.id, error)
            await asyncio.wait([self._renewing])
            await self._client.close()

    async def _renew(self) -> None:
        # The times that it started with are within the tenant's ceilings.
        lifetime_ms = self.sandbox.expires_in_ms
        idle_ms = min(self.sandbox.idle_expires_in_ms or lifetime_ms, lifetime_ms)
        while True:
            await asyncio.sleep(idle_ms / 1000 / _RENEWALS_PER_TERM)
            try:
                await self.sandbox.extend(lifetime_ms=lifetime_ms, idle_ms=idle_ms)
            except Error as error:
                _logger.warning("cannot extend sandbox %s: %s", self.sandbox.id, error)
                if isinstance(error, Problem) and not error.retryable:
                    return


async def _start_when_there_is_room(
    client: AsyncClient, config: OncevmConfig, labels: dict[str, str]
) -> AsyncSandbox:
    while True:
        try:
            return await client.sandbox(
                image=config.image,
                machine=machine(config),
                packages=config.packages,
                grants=config.grants,
                user=config.user,
                cwd=config.cwd,
                env=config.env,
                labels=labels,
            )
        except Problem as problem:
            # The client has retried for a minute, but the samples ahead may take hours.
            if problem.code != "overloaded":
                raise
            _logger.warning("a sample waits for a sandbox: %s", problem.detail)
            await asyncio.sleep(1)
