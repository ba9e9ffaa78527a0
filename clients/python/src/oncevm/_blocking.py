"""The blocking client. It is thread-safe."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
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
from ._transport import Transport
from ._waiting import Waiting

_SIGKILL = 9


class Client:
    """A client of the service at `url`, by default `$ONCEVM_URL` or http://127.0.0.1:7878."""

    def __init__(self, url: str | None = None, **options: Unpack[ClientOptions]) -> None:
        self._transport = Transport(Service(url, **options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections. Sandboxes keep running."""
        self._transport.http.close()

    def run(
        self, language: str | None = None, code: str | None = None, **options: Unpack[RunOptions]
    ) -> Run:
        """Runs code in a fresh VM."""
        return self._transport.send(_routes.run(language=language, code=code, **options))

    def stream(
        self, language: str | None = None, code: str | None = None, **options: Unpack[RunOptions]
    ) -> AbstractContextManager[Iterator[Event]]:
        """Runs code and yields events, ending with the `Run`. Leaving early cancels the run."""
        return self._transport.events(
            _routes.run(language=language, code=code, **options), run_event
        )

    def run_batch(
        self, language: str | None = None, code: str | None = None, **options: Unpack[BatchOptions]
    ) -> Batch:
        """Compiles code once, runs each of the `cases` in a fresh VM, and judges it."""
        return self._transport.send(_routes.batch(language=language, code=code, **options))

    def stream_batch(
        self, language: str | None = None, code: str | None = None, **options: Unpack[BatchOptions]
    ) -> AbstractContextManager[Iterator[BatchEvent]]:
        """The same, with each case as it ends and then the `Batch`. Leaving early cancels it."""
        return self._transport.events(
            _routes.batch(language=language, code=code, **options), batch_event
        )

    def images(self) -> list[Image]:
        """Lists the images that the service has or can build."""
        return self._transport.send(_routes.images())

    def prepare(self, language: str | None = None, **options: Unpack[PrepareOptions]) -> Image:
        """Waits until the image and the packages are built, so that no later run does."""
        return self._transport.send(_routes.prepare(language=language, **options))

    def stream_prepare(
        self, language: str | None = None, **options: Unpack[PrepareOptions]
    ) -> AbstractContextManager[Iterator[Progress | Image]]:
        """The same, with each step and then the `Image`. Leaving early ends only the wait."""
        return self._transport.events(_routes.prepare(language=language, **options), build_event)

    def usage(self) -> TenantUsage:
        """Returns what this tenant has used since the executor started."""
        return self._transport.send(_routes.usage())

    def sandbox(self, language: str | None = None, **options: Unpack[SandboxOptions]) -> "Sandbox":
        """Starts a VM for many commands."""
        call = _routes.start_sandbox(language=language, **options)
        return Sandbox(self._transport, self._transport.send(call))

    def attach(self, sandbox_id: str) -> "Sandbox":
        """Returns a running or a paused sandbox by its id."""
        call = _routes.SandboxRoutes(sandbox_id).describe()
        return Sandbox(self._transport, self._transport.send(call))

    def snapshots(self) -> list[Snapshot]:
        """Lists this tenant's named snapshots."""
        return self._transport.send(_routes.snapshots())

    def remove_snapshot(self, name: str) -> None:
        """Removes a snapshot for good. The sandboxes that were started from it go on."""
        self._transport.send(_routes.remove_snapshot(name))

    def sandboxes(self) -> list["Sandbox"]:
        """Lists this tenant's sandboxes, running and paused."""
        return [Sandbox(self._transport, it) for it in self._transport.send(_routes.sandboxes())]


class Sandbox(_routes.Description):
    """One VM for many commands. A `with` block destroys it on exit, unless it paused it."""

    def __init__(self, transport: Transport, description: _routes.Described) -> None:
        self._describe(description)
        self._transport = transport
        self._routes = _routes.SandboxRoutes(self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.state != "paused":
            self.destroy()

    def destroy(self) -> None:
        """Destroys the sandbox. Does nothing if it has already ended."""
        with ignore_ended_sandbox():
            self._transport.send(self._routes.destroy())

    def run(self, code: str, *, language: str | None = None, **options: Unpack[CodeOptions]) -> Run:
        """Runs code in the sandbox's language, or in that one of a container image's."""
        return self._transport.send(self._routes.run(code=code, language=language, **options))

    def cell(self, code: str, **options: Unpack[CellOptions]) -> Run:
        """Runs a notebook cell, which sees the variables of earlier cells."""
        return self._transport.send(self._routes.run(code=code, mode="cell", **options))

    def create_context(
        self, language: str | None = None, *, cwd: str | None = None, user: str | None = None
    ) -> Context:
        """Adds an interpreter with variables of its own, for `cell(code, context=ID)`."""
        call = self._routes.create_context(language=language, cwd=cwd, user=user)
        return self._transport.send(call)

    def contexts(self) -> list[Context]:
        """Lists the interpreters for cells."""
        return self._transport.send(self._routes.contexts())

    def restart_context(self, context: int) -> None:
        """Gives the context with this id a new interpreter, without its variables."""
        self._transport.send(self._routes.restart_context(context))

    def remove_context(self, context: int) -> None:
        """Ends the context with this id."""
        self._transport.send(self._routes.remove_context(context))

    def exec(self, args: Sequence[str], **options: Unpack[CommandOptions]) -> Run:
        """Runs a program, with no shell."""
        return self._transport.send(self._routes.run(args=args, **options))

    def bash(self, command: str, **options: Unpack[CommandOptions]) -> Run:
        """Runs a command line in a new bash."""
        return self.exec(["bash", "-c", command], **options)

    def stream(
        self, code: str | None = None, **options: Unpack[StreamOptions]
    ) -> AbstractContextManager[Iterator[Event]]:
        """Runs code, or else the program in `args`, as `Client.stream` does."""
        return self._transport.events(self._routes.run(code=code, **options), run_event)

    def read_file(self, path: str, *, user: str | None = None) -> bytes:
        """Reads a whole file. A relative path starts at /workspace."""
        return self._transport.send(self._routes.read_file(path, user))

    def read_lines(
        self, path: str, first: int = 1, count: int | None = None, *, user: str | None = None
    ) -> Lines:
        """Reads `count` lines of a text file, or all, from line `first`, which counts from 1."""
        return self._transport.send(self._routes.read_lines(path, first, count, user))

    def edit_file(
        self, path: str, old: str, new: str, *, all: bool = False, user: str | None = None
    ) -> int:
        """Replaces the one occurrence of `old`, or with `all` every one, and returns how many.

        The file keeps its line ends, encoding and mode. After a `Problem` it is unchanged.
        """
        call = self._routes.edit_file(path, user, old=old, new=new, all=all)
        return self._transport.send(call)

    def download(
        self, path: str, *, user: str | None = None
    ) -> AbstractContextManager[Iterator[bytes]]:
        """Streams a file in chunks."""
        return self._transport.chunks(self._routes.read_file(path, user))

    def write_file(
        self,
        path: str,
        content: str | bytes | Iterable[bytes],
        *,
        mode: int | None = None,
        user: str | None = None,
    ) -> None:
        """Writes a file, and any missing directories. `content` may be a binary file object."""
        self._transport.send(self._routes.write_file(path, content, mode, user))

    def download_tar(
        self, path: str = "/workspace", *, user: str | None = None
    ) -> AbstractContextManager[Iterator[bytes]]:
        """Streams a directory as an uncompressed tar."""
        return self._transport.chunks(self._routes.read_tar(path, user))

    def write_tar(
        self, path: str, tar: bytes | Iterable[bytes], *, user: str | None = None
    ) -> None:
        """Unpacks an uncompressed tar into a directory."""
        self._transport.send(self._routes.write_tar(path, tar, user))

    def upload_project(
        self, directory: str | os.PathLike[str], path: str = "/workspace", *, history: bool = False
    ) -> None:
        """Copies the files that Git would see in a local directory, and makes them the baseline.

        With `history`, the repository's commits come along, without its credentials and hooks.
        """
        with _project.pack(directory, history) as tar:
            self._transport.send(self._routes.write_project(path, tar))

    def entries(self, path: str = "/workspace", *, user: str | None = None) -> list[Entry]:
        """Lists a directory."""
        return self._transport.send(self._routes.entries(path, user))

    def details(self, path: str, *, depth: int = 0, user: str | None = None) -> list[Details]:
        """Describes the path itself, or with a `depth` what is up to that many levels below it."""
        return self._transport.send(self._routes.details(path, depth, user))

    def make_directory(self, path: str, *, user: str | None = None) -> None:
        """Makes a directory and its missing parents. It is a `Problem` if the path exists."""
        self._transport.send(self._routes.make_directory(path, user))

    def move(self, source: str, destination: str, *, user: str | None = None) -> None:
        """Moves or renames a file or a directory."""
        self._transport.send(self._routes.move(source, destination, user))

    def set_attributes(
        self, path: str, attributes: Mapping[str, str], *, user: str | None = None
    ) -> None:
        """Sets extended attributes. The guest sees each name with `user.` before it."""
        self._transport.send(self._routes.set_attributes(path, attributes, user))

    def watch(
        self, path: str = "/workspace", *, recursive: bool = False, user: str | None = None
    ) -> "Watcher":
        """Starts to collect what happens in a directory."""
        call = self._routes.watch(user, path=path, recursive=recursive)
        return Watcher(self._transport, self._transport.send(call))

    def remove(self, path: str, *, user: str | None = None) -> None:
        """Removes a file, or a directory recursively."""
        self._transport.send(self._routes.remove(path, user))

    def diff(self) -> Changes:
        """Returns the changes since the start, or since `reset_diff`."""
        return self._transport.send(self._routes.diff())

    def patch(self, path: str = "/workspace") -> bytes:
        """Returns a directory's changes for `git apply`.

        It leaves out .git, and caches and ignored files unless a file was moved there.
        """
        return self._transport.send(self._routes.patch(path))

    def install(
        self, packages: str | Sequence[str], *, manager: Literal["pip", "npm"] | None = None
    ) -> str:
        """Adds packages, by default those of its language, and says what was installed."""
        return self._transport.send(self._routes.install(packages, manager))

    def reset_diff(self) -> None:
        """Makes the current files the baseline."""
        self._transport.send(self._routes.reset_diff())

    def usage(self) -> SandboxUsage:
        """Returns its CPU time so far, and the memory and the disk that it uses now."""
        return self._transport.send(self._routes.usage())

    def refresh(self) -> None:
        """Asks for its state and its deadlines again. That does not reset its idle timer."""
        self._describe(self._transport.send(self._routes.describe()))

    def extend(self, *, lifetime_ms: int | None = None, idle_ms: int | None = None) -> None:
        """Gives it a new lifetime or idle timeout, counted from now."""
        call = self._routes.update(lifetime_ms=lifetime_ms, idle_ms=idle_ms)
        self._describe(self._transport.send(call))

    def narrow_grants(self, grants: Sequence[str]) -> None:
        """Gives up all its grants but these, for good, and cuts their connections."""
        self._describe(self._transport.send(self._routes.update(grants=grants)))

    def pause(self, *, keep_memory: bool = True) -> None:
        """Saves it on the service's disk and ends its VM, until `resume`.

        With `keep_memory=False` only its files are saved, and it boots from those.
        """
        self._describe(self._transport.send(self._routes.pause(keep_memory)))

    def resume(
        self, *, lifetime_ms: int | None = None, idle_ms: int | None = None, reboot: bool = False
    ) -> None:
        """Brings it back. `processes_lost` then says whether it had to boot from its files."""
        call = self._routes.resume(lifetime_ms=lifetime_ms, idle_ms=idle_ms, reboot=reboot)
        self._describe(self._transport.send(call))

    def save_snapshot(self, name: str, *, replace: bool = False) -> Snapshot:
        """Saves it under a name, for `sandbox(snapshot=name)`, and lets it run on."""
        return self._transport.send(self._routes.save_snapshot(name=name, replace=replace))

    def fork(self, count: int = 1) -> list["Sandbox"]:
        """Starts independent copies, with its memory, processes and files."""
        copies = self._transport.send(self._routes.fork(count))
        return [Sandbox(self._transport, it) for it in copies]

    def spawn(
        self,
        args: Sequence[str],
        *,
        terminal: tuple[int, int] | None = None,
        **options: Unpack[ProcessOptions],
    ) -> "Process":
        """Starts a program in the background, perhaps on a `terminal` of (columns, rows)."""
        call = self._routes.spawn(terminal, args=args, **options)
        return Process(self._transport, self._transport.send(call))

    def spawn_bash(
        self,
        command: str,
        *,
        terminal: tuple[int, int] | None = None,
        **options: Unpack[ProcessOptions],
    ) -> "Process":
        """Starts a command line in the background."""
        return self.spawn(["bash", "-c", command], terminal=terminal, **options)

    def processes(self) -> list["Process"]:
        """Lists the background processes, including those inherited in a fork."""
        found = self._transport.send(self._routes.processes())
        return [Process(self._transport, it) for it in found]

    def fetch(
        self, port: int, path: str = "/", *, method: str = "GET", **options: Any
    ) -> httpx.Response:
        """Sends a request to a server in the guest. `options` are httpx's, such as `json`."""
        service, page = self._transport.service, self._routes.page(port, path)
        with service.translate_errors():
            response = self._transport.http.request(method, page, **options)
        return guest_response(service, response)

    def port_url(self, port: int) -> str:
        """Returns the URL that proxies to this port of the guest. It needs the client's token."""
        return f"{self._transport.service.url}/{self._routes.port(port)}"


class Process:
    """A background process in a sandbox."""

    def __init__(self, transport: Transport, routes: _routes.ProcessRoutes) -> None:
        self.id = routes.id
        self.pid = routes.pid
        self.args = routes.args
        self._transport = transport
        self._routes = routes

    def read(self, *, wait_ms: int = 0, offset: OutputOffset | None = None) -> ProcessOutput:
        """Returns new output, or the output from `offset`. Waits up to `wait_ms` (at most 60,000).

        A read that fails or is cancelled loses nothing: the next one starts at the same place.
        """
        with self._routes.read(wait_ms, offset) as call:
            return self._transport.send(call)

    def wait(self, text: str | None = None, *, timeout_ms: int | None = None) -> ProcessOutput:
        """Reads until it ends, prints `text`, or the time has passed. Returns all that was read."""
        waiting = Waiting(text, timeout_ms)
        while True:
            if output := waiting.add(self.read(wait_ms=waiting.wait_ms())):
                return output

    def write(self, data: str | bytes, *, close: bool = False) -> None:
        """Writes to its standard input, and then closes that if `close` is set."""
        self._transport.send(self._routes.write(data, close))

    def resize(self, columns: int, rows: int) -> None:
        """Changes the size of its terminal."""
        self._transport.send(self._routes.resize(columns, rows))

    def signal(self, number: int) -> None:
        """Signals its process group. `number` is a Linux signal number."""
        self._transport.send(self._routes.signal(number))

    def kill(self) -> None:
        """Kills its process group. Its output can still be read."""
        self.signal(_SIGKILL)

    def remove(self) -> None:
        """Kills the process and discards its output."""
        self._transport.send(self._routes.remove())


class Watcher:
    """Collects what happens in a directory. A `with` block removes it on exit."""

    def __init__(self, transport: Transport, routes: _routes.WatcherRoutes) -> None:
        self.id = routes.id
        self._transport = transport
        self._routes = routes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with ignore_ended_sandbox():
            self.remove()

    def read(self, *, wait_ms: int = 0) -> list[FileEvent]:
        """Returns the events since the last read, after waiting up to `wait_ms` for one."""
        return self._transport.send(self._routes.read(wait_ms))

    def remove(self) -> None:
        """Stops watching."""
        self._transport.send(self._routes.remove())
