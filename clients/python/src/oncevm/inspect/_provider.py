"""Inspect's interface for sandboxes: one VM for each sample."""

import posixpath
from typing import Any, ClassVar, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    sandboxenv,
)
from pydantic import BaseModel

from .._asynchronous import AsyncClient, AsyncSandbox
from . import _failures
from ._commands import Commands
from ._config import OncevmConfig, machine, resolve
from ._lease import Lease

_TASK_LABEL = "inspect_task"
# What one tenant of several may have by default.
_MAX_SANDBOXES = 32


@sandboxenv(name="oncevm")
class OncevmSandboxEnvironment(SandboxEnvironment):
    """A sample's sandbox. `sandbox` is the client's object for it."""

    _open: ClassVar[set["OncevmSandboxEnvironment"]] = set()

    def __init__(self, lease: Lease, config: OncevmConfig) -> None:
        super().__init__()
        self.sandbox: AsyncSandbox = lease.sandbox
        self._lease = lease
        self._commands = Commands(lease.sandbox)
        self._directory = posixpath.join("/workspace", config.cwd or "")
        self._user = config.user

    @classmethod
    def config_files(cls) -> list[str]:
        # They are claimed in order to be refused. Else the task would run in the wrong image.
        return [
            "compose.yaml",
            "compose.yml",
            "docker-compose.yaml",
            "docker-compose.yml",
            "Dockerfile",
        ]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return OncevmConfig.model_validate(config)

    @classmethod
    def default_concurrency(cls) -> int:
        return _MAX_SANDBOXES

    @classmethod
    async def task_init(cls, task_name: str, config: BaseModel | str | None) -> None:
        wanted = resolve(config)
        async with AsyncClient() as client:
            await client.prepare(
                image=wanted.image, machine=machine(wanted), packages=wanted.packages
            )

    @classmethod
    async def sample_init(
        cls, task_name: str, config: BaseModel | str | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        wanted = resolve(config)
        labels = {_TASK_LABEL: task_name, "inspect_sample": str(metadata.get("__sample_id__", ""))}
        environment = cls(await Lease.start(wanted, labels), wanted)
        cls._open.add(environment)
        try:
            await environment._learn_defaults()
        except BaseException:
            await environment._close(destroy=True)
            raise
        return {"default": environment}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: BaseModel | str | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._close(destroy=True)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: BaseModel | str | None, cleanup: bool
    ) -> None:
        # Inspect calls this once all tasks of the run have ended.
        for environment in list(cls._open):
            await environment._close(destroy=cleanup)
            if not cleanup:
                print(f"The oncevm sandbox {environment.sandbox.id} is left to expire.")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with AsyncClient() as client:
            if id is None:
                found = [it for it in await client.sandboxes() if _TASK_LABEL in it.labels]
            else:
                found = [await client.attach(id)]
            for sandbox in found:
                await sandbox.destroy()
                print(f"Destroyed the oncevm sandbox {sandbox.id}.")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        stdin = input.encode() if isinstance(input, str) else input or b""
        directory = None if cwd is None else self._absolute(cwd)
        with _failures.of_sandbox():
            return await self._commands.exec(cmd, stdin, timeout, cwd=directory, env=env, user=user)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _failures.of_file(file):
            await self.sandbox.write_file(self._absolute(file), contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limits, content = SandboxEnvironmentLimits, bytearray()
        with _failures.of_file(file):
            # Unless a user is named, the service reads all of /workspace, whatever its modes.
            download = self.sandbox.download(self._absolute(file), user=user or self._user)
            async with download as chunks:
                async for chunk in chunks:
                    content += chunk
                    if len(content) > limits.MAX_READ_FILE_SIZE:
                        raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else bytes(content)

    def _absolute(self, path: str) -> str:
        return posixpath.join(self._directory, path)

    async def _learn_defaults(self) -> None:
        """A container image has its own directory and user, and files must agree with commands."""
        lines = (await self.exec(["/bin/sh", "-c", "pwd; exec id -u"])).stdout.splitlines()
        if len(lines) == 2:
            self._directory, self._user = lines[0], self._user or lines[1]

    async def _close(self, *, destroy: bool) -> None:
        if self in self._open:
            self._open.remove(self)
            await self._lease.end(destroy=destroy)
