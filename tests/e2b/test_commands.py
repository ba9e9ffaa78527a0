import asyncio

import pytest
from e2b import (
    AsyncSandbox,
    CommandExitException,
    NotFoundException,
    PtySize,
    SandboxException,
    TimeoutException,
)
from harness import LONG_TIMEOUT, wait_for
from support import read_until, run


def pids(box):
    return [it.pid for it in box.commands.list()]


def test_a_command_has_its_variables_streams_and_exit_code(box):
    stdout, stderr = [], []
    # With no standard input, `read` meets its end at once.
    command = 'read -r; echo "$FROM_SANDBOX $FROM_COMMAND $USER $HOME $PWD"; echo é >&2; exit 3'
    with pytest.raises(CommandExitException) as raised:
        envs = {"FROM_COMMAND": "command"}
        run(box, command, envs=envs, on_stdout=stdout.append, on_stderr=stderr.append)
    result = raised.value
    assert result.exit_code == 3
    assert result.stdout == "".join(stdout) == "sandbox command user /home/user /home/user\n"
    assert result.stderr == "".join(stderr) == "é\n"


def test_a_background_command_is_listed_attached_to_again_and_fed(box):
    command = 'echo "$UID in $PWD"; while read -r line; do echo "got $line"; done; echo end'
    process = run(box, command, background=True, stdin=True, user="root", cwd="/tmp")
    read_until(process, "0 in /tmp\n")
    process.disconnect()

    (listed,) = [it for it in box.commands.list() if it.pid == process.pid]
    assert (listed.cmd, listed.args, listed.cwd) == ("/bin/bash", ["-l", "-c", command], "/tmp")

    attached = box.commands.connect(process.pid, timeout=LONG_TIMEOUT)
    box.commands.send_stdin(process.pid, "one\n")
    box.commands.send_stdin(process.pid, b"two\n")
    box.commands.close_stdin(process.pid)
    assert attached.wait().stdout == "got one\ngot two\nend\n"
    assert process.pid not in pids(box)


def test_a_command_is_killed(box):
    process = run(box, "read -r", background=True, stdin=True)
    assert process.kill()
    with pytest.raises(CommandExitException) as raised:
        process.wait()
    assert raised.value.exit_code == -1
    assert not box.commands.kill(process.pid)
    with pytest.raises(NotFoundException):
        box.commands.connect(process.pid)


def test_a_command_ends_at_its_timeout(box):
    command = "read -r never"
    with pytest.raises(TimeoutException):
        box.commands.run(command, stdin=True, timeout=1)
    wait_for(lambda: all(command not in it.args for it in box.commands.list()))


def test_a_command_that_cannot_start_says_why(box):
    with pytest.raises(SandboxException, match="/no/such/place"):
        run(box, "true", cwd="/no/such/place")


def test_three_megabytes_of_output_arrive_whole(box):
    expected = "".join(f"{n}\n" for n in range(1, 450_001))
    assert len(expected) > 3_000_000

    async def output():
        same = await AsyncSandbox.connect(box.sandbox_id)
        return (await run(same, "seq 450000")).stdout

    # pytest would take minutes to show the difference of such strings.
    stdout = asyncio.run(output())
    assert (len(stdout), hash(stdout)) == (len(expected), hash(expected))


def test_a_terminal_is_typed_at_resized_and_attached_to_again(box):
    terminal = box.pty.create(PtySize(rows=24, cols=80), envs={"NAME": "pty"}, timeout=LONG_TIMEOUT)
    box.pty.send_stdin(terminal.pid, b'[[ -t 0 ]] && echo "$NAME $TERM $LINES $COLUMNS"\n')
    read_until(terminal, "pty xterm-256color 24 80\r\n")
    terminal.disconnect()

    attached = box.pty.connect(terminal.pid, timeout=LONG_TIMEOUT)
    box.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    box.pty.send_stdin(terminal.pid, b"stty size; exit 7\n")
    screen = bytearray()
    with pytest.raises(CommandExitException) as raised:
        attached.wait(on_pty=screen.extend)
    assert raised.value.exit_code == 7
    assert b"30 100\r\n" in screen
