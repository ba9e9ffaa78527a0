"""A client for the oncevm service, which runs untrusted code in fresh microVMs."""

from ._asynchronous import AsyncClient, AsyncProcess, AsyncSandbox
from ._blocking import Client, Process, Sandbox
from ._errors import Error, Problem, TransportError
from ._requests import File, Limits, Machine
from ._responses import (
    Change,
    Changes,
    Display,
    Entry,
    Event,
    Image,
    Lines,
    Output,
    OutputOffset,
    ProcessOutput,
    Progress,
    Run,
    RunError,
    Snapshot,
    Start,
    TenantUsage,
    Usage,
)

__all__ = [
    "AsyncClient",
    "AsyncProcess",
    "AsyncSandbox",
    "Change",
    "Changes",
    "Client",
    "Display",
    "Entry",
    "Error",
    "Event",
    "File",
    "Image",
    "Limits",
    "Lines",
    "Machine",
    "Output",
    "OutputOffset",
    "Problem",
    "Process",
    "ProcessOutput",
    "Progress",
    "Run",
    "RunError",
    "Sandbox",
    "Snapshot",
    "Start",
    "TenantUsage",
    "TransportError",
    "Usage",
]
