"""Runs Inspect's commands as a sandbox's runs."""

import contextlib
import errno
import re
import shlex
import uuid
from collections.abc import AsyncIterator
from typing import Unpack

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
)

from .._asynchronous import AsyncSandbox
from .._errors import Error, Problem
from .._requests import ProcessOptions
from .._responses import Run

# A request holds 64 MiB, in which input is base64, and 1 MiB of arguments and variables.
_MAX_INLINE_INPUT_BYTES = 32 << 20
_MAX_INLINE_ARGUMENT_BYTES = 768 << 10
_BYTES_BESIDE_AN_ARGUMENT = 9
# A run always has a limit, so this stands for none.
_WEEK_MS = 7 * 24 * 3600 * 1000
_CANNOT_RUN = 126
_SIGKILL = 9
_REMOVE_SECONDS = 10


class Commands:
    def __init__(self, sandbox: AsyncSandbox) -> None:
        self._sandbox = sandbox
        self._ceilings: dict[str, int] = {}

    async def exec(
        self, args: list[str], stdin: bytes, timeout: int | None, **options: Unpack[ProcessOptions]
    ) -> ExecResult[str]:
        wall_ms = _WEEK_MS if timeout is None else max(int(timeout * 1000), 1)
        output_bytes = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            async with self._fitted(args, stdin, options.get("user")) as (sent, sent_stdin):
                run = await self._run(sent, sent_stdin, wall_ms, output_bytes, options)
        except Problem as problem:
            # A model can cause these, and should read why, as it would from a shell.
            if problem.field in ("args", "env", "cwd"):
                return ExecResult(False, _CANNOT_RUN, "", f"oncevm: {problem.detail}\n")
            raise
        self._raise_if_stopped(run, wall_ms)
        if run.stdout_truncated or run.stderr_truncated:
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            if (allowed := self._allowed("output_bytes", output_bytes)) < output_bytes:
                limit = f"{allowed} bytes"
            raise OutputLimitExceededError(limit, run.stdout + run.stderr)
        denial = f"oncevm: cannot run {args[0]}: Permission denied"
        if run.exit_code == _CANNOT_RUN and run.stderr.startswith(denial):
            raise PermissionError(errno.EACCES, "Permission denied", args[0])
        code = 128 + (run.signal or _SIGKILL) if run.exit_code is None else run.exit_code
        return ExecResult(code == 0, code, run.stdout, run.stderr)

    def _allowed(self, limit: str, wanted: int) -> int:
        return min(wanted, self._ceilings.get(f"limits.{limit}", wanted))

    async def _run(
        self,
        args: list[str],
        stdin: bytes,
        wall_ms: int,
        output_bytes: int,
        options: ProcessOptions,
    ) -> Run:
        """Most commands stay far below their limits, so one above a ceiling is not an error."""
        while True:
            time_ms = self._allowed("wall_ms", wall_ms)
            size = self._allowed("output_bytes", output_bytes)
            try:
                return await self._sandbox.exec(
                    args, stdin=stdin, limits={"wall_ms": time_ms, "output_bytes": size}, **options
                )
            except Problem as problem:
                # Only a refusal tells a tenant its ceilings.
                field = problem.field or ""
                asked = {"limits.wall_ms": time_ms, "limits.output_bytes": size}.get(field, 0)
                found = re.search(r"ceiling of (\d+)", problem.detail)
                if not found or int(found[1]) >= asked:
                    raise
                self._ceilings[field] = int(found[1])

    def _raise_if_stopped(self, run: Run, wall_ms: int) -> None:
        if run.status == "timeout" and run.error and run.error.type == "WallTimeLimit":
            allowed_ms = self._allowed("wall_ms", wall_ms)
            cause = ", the service's ceilings.time_ms" if allowed_ms < wall_ms else ""
            raise SandboxTimeoutError(
                f"Command timed out after {allowed_ms / 1000:g} seconds{cause}",
                run.stdout + run.stderr,
                reason="command",
            )
        if run.status in ("timeout", "crashed", "cancelled"):
            raise SandboxUnavailableError(run.error.message if run.error else run.status)

    @contextlib.asynccontextmanager
    async def _fitted(
        self, args: list[str], stdin: bytes, user: str | None
    ) -> AsyncIterator[tuple[list[str], bytes]]:
        """Yields arguments and input that fit a request. What is too large goes through files."""
        size = sum(len(it.encode()) + _BYTES_BESIDE_AN_ARGUMENT for it in args)
        fits = size <= _MAX_INLINE_ARGUMENT_BYTES and len(stdin) <= _MAX_INLINE_INPUT_BYTES
        # A shell would drop a NUL silently, and the service refuses it.
        if fits or any("\0" in it for it in args):
            yield args, stdin
            return
        stem = f"/tmp/.oncevm-inspect-{uuid.uuid4().hex}"
        script = f"exec {shlex.join(args)} <{stem}.in\n"
        files = {f"{stem}.in": stdin, f"{stem}.sh": script.encode()}
        try:
            for path, content in files.items():
                await self._sandbox.write_file(path, content, mode=0o600, user=user)
            # By its whole path, since the image's PATH may have a directory of another user's.
            yield ["/bin/sh", f"{stem}.sh"], b""
        finally:
            with anyio.move_on_after(_REMOVE_SECONDS, shield=True):
                for path in files:
                    with contextlib.suppress(Error):
                        await self._sandbox.remove(path, user=user)
