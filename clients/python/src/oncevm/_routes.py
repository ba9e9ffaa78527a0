"""Requests as data, shared by the blocking and the asyncio client."""

import contextlib
import functools
import json
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Generic, TypeVar
from urllib.parse import quote, unquote, urlsplit

from . import _requests, _responses
from ._errors import Problem
from ._responses import (
    Changes,
    Context,
    Details,
    Entry,
    FileEvent,
    Image,
    Lines,
    OutputOffset,
    ProcessOutput,
    Run,
    SandboxUsage,
    TenantUsage,
)

T = TypeVar("T")
Described = dict[str, Any]
Body = str | bytes | Iterable[bytes] | AsyncIterable[bytes]

_BYTES = {"Content-Type": "application/octet-stream"}
_JSON = {"Content-Type": "application/json"}
_TAR = {"Content-Type": "application/x-tar"}
_SANDBOXES = "v1/sandboxes"


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    path: str
    parse: Callable[[bytes], T]
    query: Mapping[str, str] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Body | None = None

    @property
    def can_retry(self) -> bool:
        """A streamed body can be sent only once."""
        return isinstance(self.body, str | bytes | None)


def _ignore(_: object) -> None:
    pass


def _user(user: str | None) -> dict[str, str]:
    return {} if user is None else {"user": user}


def _file(path: str, user: str | None) -> dict[str, str]:
    return {"path": path, **_user(user)}


def _get(path: str, parse: Callable[[Any], T], /, **query: str) -> Call[T]:
    return Call("GET", path, lambda body: parse(json.loads(body)), query)


def _post(path: str, parse: Callable[[Any], T], fields: Mapping[str, Any]) -> Call[T]:
    return replace(_get(path, parse), method="POST", headers=_JSON, body=_requests.encode(fields))


class Description:
    """What the service said of a sandbox when this object last asked or changed it."""

    id: str
    state: str
    """`running` or `paused`."""
    machine: _requests.Machine
    grants: list[str]
    labels: dict[str, str]
    warnings: list[str]
    processes_lost: bool
    """Whether it had to boot from its saved files."""
    expires_in_ms: int
    """Its remaining lifetime, or how long it is kept if it is paused."""
    idle_expires_in_ms: int | None

    def _describe(self, body: Any) -> None:
        self.id = body["id"]
        self.state = body.get("state", "running")
        self.machine = body.get("machine", {})
        self.grants = body.get("grants", [])
        self.labels = body.get("labels", {})
        self.warnings = body.get("warnings", [])
        self.processes_lost = body.get("processes_lost", False)
        self.expires_in_ms = body.get("expires_in_ms", 0)
        self.idle_expires_in_ms = body.get("idle_expires_in_ms")


def _description(body: Any) -> Described:
    return dict(body)


def _descriptions(body: Any) -> list[Described]:
    return [_description(it) for it in body["sandboxes"]]


def run(**fields: Any) -> Call[Run]:
    return _post("v1/runs", _responses.run, fields)


def batch(**fields: Any) -> Call[_responses.Batch]:
    return _post("v1/batches", _responses.batch, fields)


def as_events(call: Call[T]) -> Call[T]:
    return replace(call, headers={**call.headers, "Accept": "application/x-ndjson"})


def images() -> Call[list[Image]]:
    return _get("v1/images", lambda body: [_responses.build(Image, it) for it in body["images"]])


def prepare(**fields: Any) -> Call[Image]:
    return _post("v1/prepare", lambda body: _responses.build(Image, body), fields)


def usage() -> Call[TenantUsage]:
    return _get("v1/usage", lambda body: _responses.build(TenantUsage, body))


def start_sandbox(**fields: Any) -> Call[Described]:
    return _post(_SANDBOXES, _description, fields)


def sandboxes() -> Call[list[Described]]:
    return _get(_SANDBOXES, _descriptions)


def _snapshot(body: Any) -> _responses.Snapshot:
    return _responses.build(_responses.Snapshot, body)


def snapshots() -> Call[list[_responses.Snapshot]]:
    return _get("v1/snapshots", lambda body: [_snapshot(it) for it in body["snapshots"]])


def remove_snapshot(name: str) -> Call[None]:
    # A name of dots alone would be read as a step up the path.
    return Call("DELETE", f"v1/snapshots/{quote(name, safe='').replace('.', '%2E')}", _ignore)


class SandboxRoutes:
    def __init__(self, sandbox_id: str) -> None:
        self.path = f"{_SANDBOXES}/{quote(sandbox_id, safe='')}"

    def describe(self) -> Call[Described]:
        return _get(self.path, _description)

    def update(self, **fields: Any) -> Call[Described]:
        return replace(_post(self.path, _description, fields), method="PATCH")

    def pause(self, keep_memory: bool) -> Call[Described]:
        fields = {} if keep_memory else {"keep_memory": False}
        return _post(f"{self.path}/pause", _description, fields)

    def resume(self, **fields: Any) -> Call[Described]:
        return _post(f"{self.path}/resume", _description, fields)

    def save_snapshot(self, **fields: Any) -> Call[_responses.Snapshot]:
        return _post(f"{self.path}/snapshots", _snapshot, fields)

    def destroy(self) -> Call[None]:
        return Call("DELETE", self.path, _ignore)

    def run(self, **fields: Any) -> Call[Run]:
        return _post(f"{self.path}/runs", _responses.run, fields)

    def usage(self) -> Call[SandboxUsage]:
        return _get(f"{self.path}/usage", functools.partial(_responses.build, SandboxUsage))

    def create_context(self, **fields: Any) -> Call[Context]:
        return _post(f"{self.path}/contexts", functools.partial(_responses.build, Context), fields)

    def contexts(self) -> Call[list[Context]]:
        def parse(body: Any) -> list[Context]:
            return [_responses.build(Context, it) for it in body["contexts"]]

        return _get(f"{self.path}/contexts", parse)

    def restart_context(self, context: int) -> Call[None]:
        return Call("POST", f"{self.path}/contexts/{context:d}/restart", _ignore)

    def remove_context(self, context: int) -> Call[None]:
        return Call("DELETE", f"{self.path}/contexts/{context:d}", _ignore)

    def fork(self, count: int) -> Call[list[Described]]:
        return _post(f"{self.path}/forks", _descriptions, {"count": count})

    def read_file(self, path: str, user: str | None = None) -> Call[bytes]:
        return Call("GET", f"{self.path}/file", bytes, _file(path, user))

    def write_file(
        self, path: str, content: Body, mode: int | None, user: str | None = None
    ) -> Call[None]:
        query = _file(path, user) | ({} if mode is None else {"mode": f"{mode:o}"})
        return Call("PUT", f"{self.path}/file", _ignore, query, _BYTES, content)

    def remove(self, path: str, user: str | None = None) -> Call[None]:
        return Call("DELETE", f"{self.path}/file", _ignore, _file(path, user))

    def read_tar(self, path: str, user: str | None = None) -> Call[bytes]:
        return Call("GET", f"{self.path}/archive", bytes, _file(path, user))

    def write_tar(self, path: str, tar: Body, user: str | None = None) -> Call[None]:
        return Call("PUT", f"{self.path}/archive", _ignore, _file(path, user), _TAR, tar)

    def write_project(self, path: str, tar: Body) -> Call[None]:
        return replace(self.write_tar(path, tar), query={"path": path, "baseline": "true"})

    def read_lines(self, path: str, first: int, count: int | None, user: str | None) -> Call[Lines]:
        query = _file(path, user) | ({} if count is None else {"count": str(count)})
        parse = functools.partial(_responses.build, Lines)
        return _get(f"{self.path}/lines", parse, **query, first=str(first))

    def edit_file(self, path: str, user: str | None, **fields: Any) -> Call[int]:
        call = _post(f"{self.path}/file", lambda body: int(body["replacements"]), fields)
        return replace(call, method="PATCH", query=_file(path, user))

    def patch(self, path: str) -> Call[bytes]:
        return Call("GET", f"{self.path}/patch", bytes, {"path": path})

    def install(self, packages: str | Sequence[str], manager: str | None) -> Call[str]:
        names = [packages] if isinstance(packages, str) else packages
        fields = {"packages": names, "manager": manager}
        return _post(f"{self.path}/packages", lambda body: str(body["summary"]), fields)

    def entries(self, path: str, user: str | None = None) -> Call[list[Entry]]:
        def parse(body: Any) -> list[Entry]:
            return [_responses.entry(it) for it in body["entries"]]

        return _get(f"{self.path}/entries", parse, **_file(path, user))

    def details(self, path: str, depth: int, user: str | None) -> Call[list[Details]]:
        def parse(body: Any) -> list[Details]:
            return [_responses.build(Details, it) for it in body["entries"]]

        return _get(f"{self.path}/details", parse, **_file(path, user), depth=str(depth))

    def make_directory(self, path: str, user: str | None) -> Call[None]:
        return Call("POST", f"{self.path}/directory", _ignore, _file(path, user))

    def move(self, source: str, destination: str, user: str | None) -> Call[None]:
        body = _requests.encode({"from": source, "to": destination})
        return Call("POST", f"{self.path}/move", _ignore, _user(user), _JSON, body)

    def set_attributes(
        self, path: str, attributes: Mapping[str, str], user: str | None
    ) -> Call[None]:
        body = _requests.encode({"attributes": attributes})
        return Call("PATCH", f"{self.path}/attributes", _ignore, _file(path, user), _JSON, body)

    def watch(self, user: str | None, **fields: Any) -> Call["WatcherRoutes"]:
        call = _post(f"{self.path}/watchers", lambda body: WatcherRoutes(self, body), fields)
        return replace(call, query=_user(user))

    def diff(self) -> Call[Changes]:
        return _get(f"{self.path}/changes", _responses.changes)

    def reset_diff(self) -> Call[None]:
        return Call("DELETE", f"{self.path}/changes", _ignore)

    def spawn(self, terminal: tuple[int, int] | None, **fields: Any) -> Call["ProcessRoutes"]:
        call = _post(f"{self.path}/processes", lambda body: ProcessRoutes(self, body), fields)
        if terminal is None:
            return call
        columns, rows = terminal
        return replace(call, query={"terminal": f"{columns}x{rows}"})

    def processes(self) -> Call[list["ProcessRoutes"]]:
        def parse(body: Any) -> list[ProcessRoutes]:
            return [ProcessRoutes(self, it) for it in body["processes"]]

        return _get(f"{self.path}/processes", parse)

    def port(self, port: int) -> str:
        return f"{self.path}/ports/{port:d}/"

    def page(self, port: int, path: str) -> str:
        # With `..`, the request and its token would go to another route of the service.
        if ".." in unquote(urlsplit(f"/{path.lstrip('/')}").path).split("/"):
            raise ValueError("a page's path cannot have ..")
        return self.port(port) + path.lstrip("/")


class ProcessRoutes:
    def __init__(self, sandbox: SandboxRoutes, description: Any) -> None:
        self.id: int = description["id"]
        self.pid: int | None = description.get("pid")
        self.args: list[str] = description["args"]
        self.path = f"{sandbox.path}/processes/{self.id:d}"
        self._offset = _responses.build(OutputOffset, description["offset"])
        self._sends_offset = False

    @contextlib.contextmanager
    def read(self, wait_ms: int, offset: OutputOffset | None) -> Iterator[Call[ProcessOutput]]:
        """Yields the call to send, and tracks the offset by its outcome."""
        if offset is not None:
            yield self._read(wait_ms, offset)
            return

        def advance(body: bytes) -> ProcessOutput:
            output = call.parse(body)
            self._offset = output.next_offset
            return output

        call = self._read(wait_ms, self._offset if self._sends_offset else None)
        try:
            yield replace(call, parse=advance)
        except Problem:
            raise
        except BaseException:
            # If a response was lost, the service's offset is ahead of ours, so send ours.
            self._sends_offset = True
            raise

    def _read(self, wait_ms: int, offset: OutputOffset | None) -> Call[ProcessOutput]:
        fields = {"wait_ms": wait_ms, "offset": None if offset is None else asdict(offset)}
        return _post(f"{self.path}/output", _responses.process_output, fields)

    def write(self, data: str | bytes, close: bool) -> Call[None]:
        query = {"close": "true"} if close else {}
        return Call("POST", f"{self.path}/input", _ignore, query, _BYTES, data)

    def resize(self, columns: int, rows: int) -> Call[None]:
        body = _requests.encode({"columns": columns, "rows": rows})
        return Call("POST", f"{self.path}/resize", _ignore, {}, _JSON, body)

    def signal(self, number: int) -> Call[None]:
        return _post(f"{self.path}/signal", _ignore, {"signal": number})

    def remove(self) -> Call[None]:
        return Call("DELETE", self.path, _ignore)


class WatcherRoutes:
    def __init__(self, sandbox: SandboxRoutes, description: Any) -> None:
        self.id: int = description["id"]
        self.path = f"{sandbox.path}/watchers/{self.id:d}"

    def read(self, wait_ms: int) -> Call[list[FileEvent]]:
        def parse(body: Any) -> list[FileEvent]:
            return [_responses.build(FileEvent, it) for it in body["events"]]

        return _post(f"{self.path}/events", parse, {"wait_ms": wait_ms})

    def remove(self) -> Call[None]:
        return Call("DELETE", self.path, _ignore)
