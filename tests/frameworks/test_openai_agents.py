"""A SandboxAgent with a scripted model. Its SDK pins an older e2b, so it has its own virtualenv."""

import asyncio
import re
from pathlib import Path

import e2b
from agents import RunConfig, Runner, set_tracing_disabled
from agents.extensions.sandbox.e2b import (
    E2BSandboxClient,
    E2BSandboxClientOptions,
    E2BSandboxTimeouts,
)
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from harness import LONG_TIMEOUT

set_tracing_disabled(True)


def script(calls):
    """A model that makes each call, waits until its process ends, and answers with the output."""
    calls, outputs = iter(calls), []

    def respond(request):
        def call(name, **arguments):
            arguments["yield_time_ms"] = 30_000
            return [function_call(name, arguments, call_id=f"call-{len(request.input)}")]

        last = request.input[-1].get("output", "")
        outputs.append(last.partition("Output:\n")[2])
        if running := re.search(r"Process running with session ID (\d+)", last):
            return call("write_stdin", session_id=int(running[1]))
        if arguments := next(calls, None):
            return call("exec_command", **arguments)
        return [assistant_message("".join(outputs))]

    return ScriptedModel([ModelStep.respond(respond)] * 40)


def test_a_task_is_finished_and_outlasts_a_pause():
    calls = [
        {"cmd": "python3 double.py <number.txt >answer.txt; echo doubled"},
        # On a terminal the command is typed at a shell, which goes on until it is told to exit.
        {"cmd": "test -t 0 && echo on a terminal: $(cat answer.txt); kill -HUP $PPID", "tty": True},
    ]
    files = {"number.txt": b"21\n", "double.py": b"print(2 * int(input()))\n"}
    manifest = Manifest(entries={path: File(content=it) for path, it in files.items()})
    agent = SandboxAgent(name="Doubler", model=script(calls), capabilities=[Shell()])
    options = E2BSandboxClientOptions(
        sandbox_type="e2b",
        template="python",
        timeout=3600,
        timeouts=dict.fromkeys(E2BSandboxTimeouts.model_fields, LONG_TIMEOUT),
        pause_on_exit=True,
    )

    async def work():
        client = E2BSandboxClient()
        session = await client.create(manifest=manifest, options=options)
        sandbox_id = session.state.sandbox_id
        try:
            async with session:
                config = RunConfig(sandbox=SandboxRunConfig(session=session))
                result = await Runner.run(agent, "Double it.", run_config=config, max_turns=40)
            assert "doubled\n" in result.final_output
            assert "on a terminal: 42" in result.final_output
            assert (await e2b.AsyncSandbox.get_info(sandbox_id)).state == "paused"

            async with await client.resume(session.state) as resumed:
                assert resumed.state.sandbox_id == sandbox_id
                assert (await resumed.read(Path("answer.txt"))).read() == b"42\n"
        finally:
            await e2b.AsyncSandbox.kill(sandbox_id)

    asyncio.run(work())
