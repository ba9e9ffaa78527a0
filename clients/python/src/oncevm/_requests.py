"""Request options, and their encoding as JSON."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Required, TypedDict


@dataclass(frozen=True)
class File:
    """A file with explicit permission bits, such as 0o755."""

    content: str | bytes
    mode: int


class Limits(TypedDict, total=False):
    """The limits of one run."""

    wall_ms: int
    cpu_ms: int
    compile_ms: int
    memory_mib: int
    output_bytes: int


class Machine(TypedDict, total=False):
    """The size of a VM. What is left out is as the image has it."""

    memory_mib: int
    vcpus: int
    disk_mib: int | None


class ProcessOptions(TypedDict, total=False):
    env: Mapping[str, str] | None
    user: str | None
    cwd: str | None
    files: Mapping[str, str | bytes | File] | None
    labels: Mapping[str, str] | None


class CommandOptions(ProcessOptions, total=False):
    stdin: str | bytes | None
    limits: Limits | None


class CellOptions(TypedDict, total=False):
    context: int | None
    env: Mapping[str, str] | None
    rich_results: bool | None
    files: Mapping[str, str | bytes | File] | None
    labels: Mapping[str, str] | None
    stdin: str | bytes | None
    limits: Limits | None


class CodeOptions(CommandOptions, total=False):
    mode: str | None
    entrypoint: str | None
    inputs: Any
    args: Sequence[str] | None


class StreamOptions(CodeOptions, total=False):
    context: int | None
    rich_results: bool | None


class MachineOptions(TypedDict, total=False):
    image: str | None
    machine: Machine | None
    packages: Sequence[str] | None
    requirements: str | None
    install: bool | None
    grants: Sequence[str] | None


class RunOptions(CodeOptions, MachineOptions, total=False):
    diff: bool | None
    rich_results: bool | None


class Case(TypedDict, total=False):
    """One input of a batch, and what is expected for it."""

    name: str
    stdin: str | bytes
    args: Sequence[str]
    inputs: Any
    expected_stdout: str
    expected_result: Any


class BatchOptions(RunOptions, total=False):
    cases: Required[Iterable[Case]]
    compare: Literal["trimmed", "exact", "tokens"] | None
    tolerance: float | None
    stop_on_failure: bool | None


class PrepareOptions(TypedDict, total=False):
    image: str
    machine: Machine
    packages: Sequence[str]
    requirements: str


class SandboxOptions(ProcessOptions, MachineOptions, total=False):
    lifetime_ms: int | None
    idle_ms: int | None
    on_timeout: Literal["destroy", "pause", "pause_files"] | None
    auto_resume: bool | None
    snapshot: str | None
    reboot: bool | None


def encode(fields: Mapping[str, Any]) -> bytes:
    """Encodes a request's body. Unknown fields are passed on for the service to validate."""
    body = _given(fields)
    if "cases" in body:
        body["cases"] = [_given(it) if isinstance(it, Mapping) else it for it in body["cases"]]
    if isinstance(body.get("files"), Mapping):
        body["files"] = [_file(path, it) for path, it in body["files"].items()]
    return json.dumps(body, allow_nan=False, ensure_ascii=False, default=_to_json_type).encode()


_BINARY = (bytes, bytearray, memoryview)


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    # For these None is a value: the function gets null, or must return it.
    takes_none = ("inputs", "expected_result")
    body = {name: it for name, it in fields.items() if it is not None or name in takes_none}
    if isinstance(body.get("stdin"), _BINARY):
        body["stdin_base64"] = base64.b64encode(body.pop("stdin")).decode()
    return body


def _file(path: str, file: str | bytes | File) -> dict[str, Any]:
    content, mode = (file.content, file.mode) if isinstance(file, File) else (file, None)
    if isinstance(content, _BINARY):
        return {"path": str(path), "mode": mode, "base64": base64.b64encode(content).decode()}
    return {"path": str(path), "mode": mode, "text": content}


def _to_json_type(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, _BINARY):
        return list(value)
    raise TypeError(f"a request cannot hold {type(value).__name__}, which has no JSON form")
