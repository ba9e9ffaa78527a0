"""The asyncio client. Cancelling a task cancels its run."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator, Generator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Self, Unpack

import httpx

from . import _project, _routes
from ._requests import (
    BatchOptions,
    CellOptions,
    CodeOptions,
    CommandOptions,
    PrepareOptions,
    ProcessOptions,
    RunOptions,
    SandboxOptions,
    StreamOptions,
)
from ._responses import (
    Batch,
    BatchEvent,
    Changes,
    Context,
    Details,
    Entry,
    Event,
    FileEvent,
    Image,
    Lines,
    OutputOffset,
    ProcessOutput,
    Progress,
    Run,
    SandboxUsage,
    Snapshot,
    TenantUsage,
    batch_event,
    build_event,
    run_event,
)
from ._service import ClientOptions, Service, guest_response, ignore_ended_sandbox
from ._transport import AsyncTransport
from ._waiting import Waiting

_SIGKILL = 9


class AsyncClient:
    """A client of the service at `url`, by default `$ONCEVM_URL` or http://127.0.0.1:7878."""

    def __init__(self, url: str | None = None, **options: Unpack[ClientOptions]) -> None:
        self._transport = AsyncTransport(Service(url, **options))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connections. Sandboxes keep running."""
        await self._transport.http.aclose()

    async def run(
        self, language: str | None = None, code: str | None = None, **options: Unpack[RunOptions]
    ) -> Run:
        """Runs code in a fresh VM."""
        return await self._transport.send(_routes.run(language=language, code=code, **options))

    def stream(
        self, language: str | None = None, code: str | None = None, **options: Unpack[RunOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Runs code and yields events, ending with the `Run`. Leaving early cancels the run."""
        return self._transport.events(
            _routes.run(language=language, code=code, **options), run_event
        )

    async def run_batch(
        self, language: str | None = None, code: str | None = None, **options: Unpack[BatchOptions]
    ) -> Batch:
        """Compiles code once, runs each of the `cases` in a fresh VM, and judges it."""
        return await self._transport.send(_routes.batch(language=language, code=code, **options))

    def stream_batch(
        self, language: str | None = None, code: str | None = None, **options: Unpack[BatchOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[BatchEvent]]:
        """The same, with each case as it ends and then the `Batch`. Leaving early cancels it."""
        return self._transport.events(
            _routes.batch(language=language, code=code, **options), batch_event
        )

    async def images(self) -> list[Image]:
        """Lists the images that the service has or can build."""
        return await self._transport.send(_routes.images())

    async def prepare(
        self, language: str | None = None, **options: Unpack[PrepareOptions]
    ) -> Image:
        """Waits until the image and the packages are built, so that no later run does."""
        return await self._transport.send(_routes.prepare(language=language, **options))

    def stream_prepare(
        self, language: str | None = None, **options: Unpack[PrepareOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Progress | Image]]:
        """The same, with each step and then the `Image`. Leaving early ends only the wait."""
        return self._transport.events(_routes.prepare(language=language, **options), build_event)

    async def usage(self) -> TenantUsage:
        """Returns what this tenant has used since the executor started."""
        return await self._transport.send(_routes.usage())

    def sandbox(
        self, language: str | None = None, **options: Unpack[SandboxOptions]
    ) -> "_PendingSandbox":
        """Starts a VM for many commands. Await it, or use it in `async with`."""
        return _PendingSandbox(self._transport, _routes.start_sandbox(language=language, **options))

    async def attach(self, sandbox_id: str) -> "AsyncSandbox":
        """Returns a running or a paused sandbox by its id."""
        call = _routes.SandboxRoutes(sandbox_id).describe()
        return AsyncSandbox(self._transport, await self._transport.send(call))

    async def snapshots(self) -> list[Snapshot]:
        """Lists this tenant's named snapshots."""
        return await self._transport.send(_routes.snapshots())

    async def remove_snapshot(self, name: str) -> None:
        """Removes a snapshot for good. The sandboxes that were started from it go on."""
        await self._transport.send(_routes.remove_snapshot(name))

    async def sandboxes(self) -> list["AsyncSandbox"]:
        """Lists this tenant's sandboxes, running and paused."""
        return [
            AsyncSandbox(self._transport, it)
            for it in await self._transport.send(_routes.sandboxes())
        ]


class AsyncSandbox(_routes.Description):
    """One VM for many commands. An `async with` block destroys it on exit, unless it paused it."""

    def __init__(self, transport: AsyncTransport, description: _routes.Described) -> None:
        self._describe(description)
        self._transport = transport
        self._routes = _routes.SandboxRoutes(self.id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.state != "paused":
            await self.destroy()

    async def destroy(self) -> None:
        """Destroys the sandbox. Does nothing if it has already ended."""
        with ignore_ended_sandbox():
            await self._transport.send(self._routes.destroy())

    async def run(
        self, code: str, *, language: str | None = None, **options: Unpack[CodeOptions]
    ) -> Run:
        """Runs code in the sandbox's language, or in that one of a container image's."""
        return await self._transport.send(self._routes.run(code=code, language=language, **options))

    async def cell(self, code: str, **options: Unpack[CellOptions]) -> Run:
        """Runs a notebook cell, which sees the variables of earlier cells."""
        return await self._transport.send(self._routes.run(code=code, mode="cell", **options))

    async def create_context(
        self, language: str | None = None, *, cwd: str | None = None, user: str | None = None
    ) -> Context:
        """Adds an interpreter with variables of its own, for `cell(code, context=ID)`."""
        call = self._routes.create_context(language=language, cwd=cwd, user=user)
        return await self._transport.send(call)

    async def contexts(self) -> list[Context]:
        """Lists the interpreters for cells."""
        return await self._transport.send(self._routes.contexts())

    async def restart_context(self, context: int) -> None:
        """Gives the context with this id a new interpreter, without its variables."""
        await self._transport.send(self._routes.restart_context(context))

    async def remove_context(self, context: int) -> None:
        """Ends the context with this id."""
        await self._transport.send(self._routes.remove_context(context))

    async def exec(self, args: Sequence[str], **options: Unpack[CommandOptions]) -> Run:
        """Runs a program, with no shell."""
        return await self._transport.send(self._routes.run(args=args, **options))

    async def bash(self, command: str, **options: Unpack[CommandOptions]) -> Run:
        """Runs a command line in a new bash."""
        return await self.exec(["bash", "-c", command], **options)

    def stream(
        self, code: str | None = None, **options: Unpack[StreamOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Runs code, or else the program in `args`, as `AsyncClient.stream` does."""
        return self._transport.events(self._routes.run(code=code, **options), run_event)

    async def read_file(self, path: str, *, user: str | None = None) -> bytes:
        """Reads a whole file. A relative path starts at /workspace."""
        return await self._transport.send(self._routes.read_file(path, user))

    async def read_lines(
        self, path: str, first: int = 1, count: int | None = None, *, user: str | None = None
    ) -> Lines:
        """Reads `count` lines of a text file, or all, from line `first`, which counts from 1."""
        return await self._transport.send(self._routes.read_lines(path, first, count, user))

    async def edit_file(
        self, path: str, old: str, new: str, *, all: bool = False, user: str | None = None
    ) -> int:
        """Replaces the one occurrence of `old`, or with `all` every one, and returns how many.

        The file keeps its line ends, encoding and mode. After a `Problem` it is unchanged.
        """
        call = self._routes.edit_file(path, user, old=old, new=new, all=all)
        return await self._transport.send(call)

    def download(
        self, path: str, *, user: str | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        """Streams a file in chunks."""
        return self._transport.chunks(self._routes.read_file(path, user))

    async def write_file(
        self,
        path: str,
        content: str | bytes | AsyncIterable[bytes],
        *,
        mode: int | None = None,
        user: str | None = None,
    ) -> None:
        """Writes a file, and any missing directories."""
        await self._transport.send(self._routes.write_file(path, content, mode, user))

    def download_tar(
        self, path: str = "/workspace", *, user: str | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        """Streams a directory as an uncompressed tar."""
        return self._transport.chunks(self._routes.read_tar(path, user))

    async def write_tar(
        self, path: str, tar: bytes | AsyncIterable[bytes], *, user: str | None = None
    ) -> None:
        """Unpacks an uncompressed tar into a directory."""
        await self._transport.send(self._routes.write_tar(path, tar, user))

    async def upload_project(
        self, directory: str | os.PathLike[str], path: str = "/workspace", *, history: bool = False
    ) -> None:
        """Copies the files that Git would see in a local directory, and makes them the baseline.

        With `history`, the repository's commits come along, without its credentials and hooks.
        """

        async def chunks() -> AsyncIterator[bytes]:
            while chunk := await asyncio.to_thread(tar.read, _project.CHUNK_BYTES):
                yield chunk

        with await asyncio.to_thread(_project.pack, directory, history) as tar:
            await self._transport.send(self._routes.write_project(path, chunks()))

    async def entries(self, path: str = "/workspace", *, user: str | None = None) -> list[Entry]:
        """Lists a directory."""
        return await self._transport.send(self._routes.entries(path, user))

    async def details(self, path: str, *, depth: int = 0, user: str | None = None) -> list[Details]:
        """Describes the path itself, or with a `depth` what is up to that many levels below it."""
        return await self._transport.send(self._routes.details(path, depth, user))

    async def make_directory(self, path: str, *, user: str | None = None) -> None:
        """Makes a directory and its missing parents. It is a `Problem` if the path exists."""
        await self._transport.send(self._routes.make_directory(path, user))

    async def move(self, source: str, destination: str, *, user: str | None = None) -> None:
        """Moves or renames a file or a directory."""
        await self._transport.send(self._routes.move(source, destination, user))

    async def set_attributes(
        self, path: str, attributes: Mapping[str, str], *, user: str | None = None
    ) -> None:
        """Sets extended attributes. The guest sees each name with `user.` before it."""
        await self._transport.send(self._routes.set_attributes(path, attributes, user))

    async def watch(
        self, path: str = "/workspace", *, recursive: bool = False, user: str | None = None
    ) -> "AsyncWatcher":
        """Starts to collect what happens in a directory."""
        call = self._routes.watch(user, path=path, recursive=recursive)
        return AsyncWatcher(self._transport, await self._transport.send(call))

    async def remove(self, path: str, *, user: str | None = None) -> None:
        """Removes a file, or a directory recursively."""
        await self._transport.send(self._routes.remove(path, user))

    async def diff(self) -> Changes:
        """Returns the changes since the start, or since `reset_diff`."""
        return await self._transport.send(self._routes.diff())

    async def patch(self, path: str = "/workspace") -> bytes:
        """Returns a directory's changes for `git apply`.

        It leaves out .git, and caches and ignored files unless a file was moved there.
        """
        return await self._transport.send(self._routes.patch(path))

    async def install(
        self, packages: str | Sequence[str], *, manager: Literal["pip", "npm"] | None = None
    ) -> str:
        """Adds packages, by default those of its language, and says what was installed."""
        return await self._transport.send(self._routes.install(packages, manager))

    async def reset_diff(self) -> None:
        """Makes the current files the baseline."""
        await self._transport.send(self._routes.reset_diff())

    async def usage(self) -> SandboxUsage:
        """Returns its CPU time so far, and the memory and the disk that it uses now."""
        return await self._transport.send(self._routes.usage())

    async def refresh(self) -> None:
        """Asks for its state and its deadlines again. That does not reset its idle timer."""
        self._describe(await self._transport.send(self._routes.describe()))

    async def extend(self, *, lifetime_ms: int | None = None, idle_ms: int | None = None) -> None:
        """Gives it a new lifetime or idle timeout, counted from now."""
        call = self._routes.update(lifetime_ms=lifetime_ms, idle_ms=idle_ms)
        self._describe(await self._transport.send(call))

    async def narrow_grants(self, grants: Sequence[str]) -> None:
        """Gives up all its grants but these, for good, and cuts their connections."""
        self._describe(await self._transport.send(self._routes.update(grants=grants)))

    async def pause(self, *, keep_memory: bool = True) -> None:
        """Saves it on the service's disk and ends its VM, until `resume`.

        With `keep_memory=False` only its files are saved, and it boots from those.
        """
        self._describe(await self._transport.send(self._routes.pause(keep_memory)))

    async def resume(
        self, *, lifetime_ms: int | None = None, idle_ms: int | None = None, reboot: bool = False
    ) -> None:
        """Brings it back. `processes_lost` then says whether it had to boot from its files."""
        call = self._routes.resume(lifetime_ms=lifetime_ms, idle_ms=idle_ms, reboot=reboot)
        self._describe(await self._transport.send(call))

    async def save_snapshot(self, name: str, *, replace: bool = False) -> Snapshot:
        """Saves it under a name, for `sandbox(snapshot=name)`, and lets it run on."""
        return await self._transport.send(self._routes.save_snapshot(name=name, replace=replace))

    async def fork(self, count: int = 1) -> list["AsyncSandbox"]:
        """Starts independent copies, with its memory, processes and files."""
        copies = await self._transport.send(self._routes.fork(count))
        return [AsyncSandbox(self._transport, it) for it in copies]

    async def spawn(
        self,
        args: Sequence[str],
        *,
        terminal: tuple[int, int] | None = None,
        **options: Unpack[ProcessOptions],
    ) -> "AsyncProcess":
        """Starts a program in the background, perhaps on a `terminal` of (columns, rows)."""
        call = self._routes.spawn(terminal, args=args, **options)
        return AsyncProcess(self._transport, await self._transport.send(call))

    async def spawn_bash(
        self,
        command: str,
        *,
        terminal: tuple[int, int] | None = None,
        **options: Unpack[ProcessOptions],
    ) -> "AsyncProcess":
        """Starts a command line in the background."""
        return await self.spawn(["bash", "-c", command], terminal=terminal, **options)

    async def processes(self) -> list["AsyncProcess"]:
        """Lists the background processes, including those inherited in a fork."""
        found = await self._transport.send(self._routes.processes())
        return [AsyncProcess(self._transport, it) for it in found]

    async def fetch(
        self, port: int, path: str = "/", *, method: str = "GET", **options: Any
    ) -> httpx.Response:
        """Sends a request to a server in the guest. `options` are httpx's, such as `json`."""
        service, page = self._transport.service, self._routes.page(port, path)
        with service.translate_errors():
            response = await self._transport.http.request(method, page, **options)
        return guest_response(service, response)

    def port_url(self, port: int) -> str:
        """Returns the URL that proxies to this port of the guest. It needs the client's token."""
        return f"{self._transport.service.url}/{self._routes.port(port)}"


class _PendingSandbox:
    def __init__(self, transport: AsyncTransport, call: _routes.Call[_routes.Described]) -> None:
        self._transport = transport
        self._call = call

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncSandbox:
        self._sandbox = AsyncSandbox(self._transport, await self._transport.send(self._call))
        return self._sandbox

    async def __aexit__(self, *_: object) -> None:
        await self._sandbox.__aexit__()


class AsyncProcess:
    """A background process in a sandbox."""

    def __init__(self, transport: AsyncTransport, routes: _routes.ProcessRoutes) -> None:
        self.id = routes.id
        self.pid = routes.pid
        self.args = routes.args
        self._transport = transport
        self._routes = routes

    async def read(self, *, wait_ms: int = 0, offset: OutputOffset | None = None) -> ProcessOutput:
        """Returns new output, or the output from `offset`. Waits up to `wait_ms` (at most 60,000).

        A read that fails or is cancelled loses nothing: the next one starts at the same place.
        """
        with self._routes.read(wait_ms, offset) as call:
            return await self._transport.send(call)

    async def wait(
        self, text: str | None = None, *, timeout_ms: int | None = None
    ) -> ProcessOutput:
        """Reads until it ends, prints `text`, or the time has passed. Returns all that was read."""
        waiting = Waiting(text, timeout_ms)
        while True:
            if output := waiting.add(await self.read(wait_ms=waiting.wait_ms())):
                return output

    async def write(self, data: str | bytes, *, close: bool = False) -> None:
        """Writes to its standard input, and then closes that if `close` is set."""
        await self._transport.send(self._routes.write(data, close))

    async def resize(self, columns: int, rows: int) -> None:
        """Changes the size of its terminal."""
        await self._transport.send(self._routes.resize(columns, rows))

    async def signal(self, number: int) -> None:
        """Signals its process group. `number` is a Linux signal number."""
        await self._transport.send(self._routes.signal(number))

    async def kill(self) -> None:
        """Kills its process group. Its output can still be read."""
        await self.signal(_SIGKILL)

    async def remove(self) -> None:
        """Kills the process and discards its output."""
        await self._transport.send(self._routes.remove())


class AsyncWatcher:
    """Collects what happens in a directory. An `async with` block removes it on exit."""

    def __init__(self, transport: AsyncTransport, routes: _routes.WatcherRoutes) -> None:
        self.id = routes.id
        self._transport = transport
        self._routes = routes

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with ignore_ended_sandbox():
            await self.remove()

    async def read(self, *, wait_ms: int = 0) -> list[FileEvent]:
        """Returns the events since the last read, after waiting up to `wait_ms` for one."""
        return await self._transport.send(self._routes.read(wait_ms))

    async def remove(self) -> None:
        """Stops watching."""
        await self._transport.send(self._routes.remove())
