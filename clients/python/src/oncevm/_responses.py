"""Response types. Unknown fields and events are ignored."""

import base64
import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from ._errors import Problem

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class RunError:
    """An uncaught exception, or why oncevm ended the run."""

    type: str
    message: str
    traceback: str


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The time and memory that a run used."""

    queue_ms: float
    restore_ms: float
    compile_ms: float
    run_ms: float
    cpu_ms: float
    peak_memory_bytes: int | None
    """None if it is not known, as after a timeout."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A file, directory or symlink. A name that is not UTF-8 has surrogate escapes."""

    path: str
    kind: str
    mode: int
    size: int
    target: str | None


@dataclass(frozen=True, kw_only=True)
class Details(Entry):
    """An entry with its owner, its time and its extended attributes below `user.`.

    Bytes of a name that are not UTF-8 are replaced.
    """

    owner: str
    group: str
    modified_at: str
    target_kind: str | None
    attributes: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class FileEvent:
    """What happened to a path, which starts at the watched directory."""

    path: str
    kind: str
    """`created`, `written`, `removed`, `renamed` or `attributes`."""


@dataclass(frozen=True, kw_only=True)
class Change(Entry):
    """An entry that was added, modified or deleted."""

    change: str
    content: bytes | None = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Changes:
    """A diff, sorted by path. If it is truncated, a change or a file's content is missing."""

    entries: list[Change]
    truncated: bool


@dataclass(frozen=True, kw_only=True)
class Lines:
    """Some lines of a text file with their line ends, and how many the whole file has."""

    text: str
    total: int


@dataclass(frozen=True, kw_only=True)
class Display:
    """One format of a plot or a table. Formats of one object share a `group`, richest first."""

    mime: str
    text: str | None
    content: bytes = field(repr=False)
    group: int
    stdout_offset: int
    is_result: bool = False
    """Whether it shows the value of a cell that had `rich_results`."""


@dataclass(frozen=True, kw_only=True)
class _Outputs:
    stdout: str
    stderr: str
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    exit_code: int | None
    signal: int | None


@dataclass(frozen=True, kw_only=True)
class Run(_Outputs):
    """The outcome of a run. `has_result` distinguishes a null result from no result."""

    id: str
    image: str
    status: str
    result: Any
    has_result: bool
    error: RunError | None
    stdout_truncated: bool
    stderr_truncated: bool
    displays: list[Display]
    displays_truncated: bool
    changes: Changes | None
    warnings: list[str]
    usage: Usage

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass(frozen=True, kw_only=True)
class Difference:
    """Where a wrong answer first differs. A side is None if it has nothing there."""

    place: str
    expected: str | None
    actual: str | None


@dataclass(frozen=True, kw_only=True)
class CaseRun(Run):
    """The outcome of one case of a batch. `index` is its position among the cases."""

    index: int
    name: str | None
    verdict: str
    difference: Difference | None

    @property
    def ok(self) -> bool:
        return self.verdict == "accepted"


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The outcome of a batch. In a stream `cases` is empty, since each was an event."""

    id: str
    image: str
    passed: int
    total: int
    compile: Run | None
    cases: list[CaseRun]
    warnings: list[str]
    usage: Usage

    @property
    def ok(self) -> bool:
        return self.passed == self.total


@dataclass(frozen=True, kw_only=True)
class OutputOffset:
    """A position in a process's stdout and stderr, in bytes from their start."""

    stdout: int = 0
    stderr: int = 0


@dataclass(frozen=True, kw_only=True)
class ProcessOutput(_Outputs):
    """A process's output from an offset. `has_gap` is true if some was dropped."""

    has_gap: bool
    next_offset: OutputOffset
    has_ended: bool


@dataclass(frozen=True, kw_only=True)
class Image:
    """An image that the service has, or can build."""

    name: str
    description: str
    aliases: list[str]
    digest: str | None
    ready: bool
    runs_cells: bool
    memory_mib: int
    vcpus: int
    disk_mib: int | None


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The step that a build has reached. `total` is its size, if that is known."""

    step: str
    done: int
    total: int | None


@dataclass(frozen=True, kw_only=True)
class TenantUsage:
    """What the tenant has used of one executor since that started."""

    requests: int
    refusals: int
    runs: int
    run_ms: float
    cpu_ms: float
    sandboxes: int
    sandbox_ms: float


@dataclass(frozen=True, kw_only=True)
class SandboxUsage:
    """The CPU time that a sandbox has used, and how full its memory and its disk are."""

    cpu_ms: float
    memory_bytes: int
    memory_used_bytes: int
    memory_cached_bytes: int
    disk_bytes: int
    disk_used_bytes: int


@dataclass(frozen=True, kw_only=True)
class Context:
    """An interpreter for a sandbox's cells. The one with `id` 0 is the sandbox's own."""

    id: int
    language: str
    cwd: str | None
    user: str | None
    cells: int
    is_default: bool
    """Whether it takes the cells that name only their language."""


@dataclass(frozen=True, kw_only=True)
class Start:
    """The run has a VM."""

    id: str


@dataclass(frozen=True, kw_only=True)
class Output:
    """A chunk of a program's output."""

    stream: Literal["stdout", "stderr"]
    text: str


Event = Start | Output | Display | Run
BatchEvent = Start | CaseRun | Batch


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A sandbox that was saved under a name."""

    name: str
    sandbox: str
    """The id of the sandbox that was saved."""
    image: str
    image_name: str
    labels: dict[str, str]
    saved_at: str
    size_bytes: int
    expires_in_ms: int


def build(kind: type[T], body: dict[str, Any], **given: Any) -> T:
    """Builds a dataclass from `given`, and takes the other fields from `body`."""
    names = [it.name for it in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: given[name] if name in given else body[name] for name in names})


def run(body: dict[str, Any]) -> Run:
    return build(
        Run,
        body,
        **_output_bytes(body),
        result=body.get("result"),
        has_result="result" in body,
        error=build(RunError, body["error"]) if body.get("error") else None,
        displays=[_display(it) for it in body["displays"]],
        changes=changes(body) if "changes" in body else None,
        warnings=body.get("warnings", []),
        usage=_usage(body),
    )


def case_run(body: dict[str, Any]) -> CaseRun:
    difference = build(Difference, body["difference"]) if "difference" in body else None
    return build(CaseRun, body, **vars(run(body)), difference=difference)


def batch(body: dict[str, Any]) -> Batch:
    return build(
        Batch,
        body,
        compile=run(body["compile"]) if body["compile"] else None,
        cases=[case_run(it) for it in body["cases"]],
        warnings=body.get("warnings", []),
        usage=_usage(body),
    )


def process_output(body: dict[str, Any]) -> ProcessOutput:
    next_offset = build(OutputOffset, body["next_offset"])
    return build(ProcessOutput, body, **_output_bytes(body), next_offset=next_offset)


def joined(outputs: list[ProcessOutput]) -> ProcessOutput:
    """Consecutive reads as one."""
    return dataclasses.replace(
        outputs[-1],
        stdout="".join(it.stdout for it in outputs),
        stderr="".join(it.stderr for it in outputs),
        stdout_bytes=b"".join(it.stdout_bytes for it in outputs),
        stderr_bytes=b"".join(it.stderr_bytes for it in outputs),
        has_gap=any(it.has_gap for it in outputs),
    )


def changes(body: dict[str, Any]) -> Changes:
    entries = [
        build(Change, it, **_decoded_paths(it), content=_bytes_field(it, "text", "base64"))
        for it in body["changes"]
    ]
    return Changes(entries=entries, truncated=body["changes_truncated"])


def entry(body: dict[str, Any]) -> Entry:
    return build(Entry, body, **_decoded_paths(body))


def problem(body: dict[str, Any]) -> Problem:
    retryable = body["retryable"] is True
    return Problem(body["code"], body["detail"], body["status"], retryable, body.get("field"))


def run_event(body: Any) -> Event | None:
    match body["event"]:
        case "start":
            return build(Start, body)
        case "stdout" | "stderr":
            return build(Output, body, stream=body["event"])
        case "display":
            return _display(body)
        case "response":
            return run(body)
    return None


def batch_event(body: Any) -> BatchEvent | None:
    match body["event"]:
        case "start":
            return build(Start, body)
        case "case":
            return case_run(body)
        case "response":
            return batch(body)
    return None


def build_event(body: Any) -> Progress | Image | None:
    match body["event"]:
        case "progress":
            return build(Progress, body)
        case "response":
            return build(Image, body)
    return None


class EventReader(Generic[T]):
    """Splits a stream at newlines only, since JSON may contain Unicode's other line breaks."""

    def __init__(self, parse: Callable[[Any], T | None]) -> None:
        self._parse = parse
        self._line = bytearray()
        self._has_response = False

    def feed(self, chunk: bytes) -> list[T | Problem]:
        *ends, rest = chunk.split(b"\n")
        events: list[T | Problem] = []
        for end in ends:
            body = json.loads(self._line + end)
            self._line.clear()
            self._has_response |= body["event"] == "response"
            if body["event"] == "problem":
                events.append(problem(body))
            elif (event := self._parse(body)) is not None:
                events.append(event)
        self._line += rest
        return events

    def finish(self) -> None:
        if not self._has_response:
            raise ValueError("the events ended without a response")


def _usage(body: dict[str, Any]) -> Usage:
    return build(Usage, {"peak_memory_bytes": None, **body["usage"]})


def _display(body: dict[str, Any]) -> Display:
    content = _bytes_field(body, "text", "base64")
    return build(Display, {"text": None, "is_result": False, **body}, content=content)


def _bytes_field(body: dict[str, Any], text: str, encoded: str) -> bytes | None:
    if encoded in body:
        return base64.b64decode(body[encoded])
    return str(body[text]).encode() if text in body else None


def _output_bytes(body: dict[str, Any]) -> dict[str, bytes | None]:
    return {
        f"{name}_bytes": _bytes_field(body, name, f"{name}_base64") for name in ("stdout", "stderr")
    }


def _decoded_paths(body: dict[str, Any]) -> dict[str, str | None]:
    exact = {name: _bytes_field(body, name, f"{name}_base64") for name in ("path", "target")}
    return {
        name: None if it is None else it.decode(errors="surrogateescape")
        for name, it in exact.items()
    }
