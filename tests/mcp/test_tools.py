"""`oncevm mcp`, through the official client."""

import asyncio
import base64
import functools
import os
import socket
import struct
import subprocess

import pytest
from mcp import Client, MCPError, StdioServerParameters

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
PATIENT = {"timeout_seconds": 600}


def synchronously(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


def connect(*flags, **options):
    command = {"command": os.environ["ONCEVM_BINARY"], "args": ["mcp", *flags]}
    return Client(StdioServerParameters(**command, env=dict(os.environ)), **options)


async def call(client, tool, is_error=False, **arguments):
    """Returns its blocks: text as text, and a picture as bytes."""
    result = await client.call_tool(tool, arguments)
    # An image's snapshot may have to be made first.
    while result.is_error and "is being built" in result.content[0].text:
        result = await client.call_tool(tool, arguments)
    assert result.is_error == is_error, result
    return [it.text if it.type == "text" else base64.b64decode(it.data) for it in result.content]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@synchronously
async def test_it_describes_its_tools_and_runs_code(mode):
    async with connect(mode=mode) as client:
        assert "no network" in client.instructions and "python-data" in client.instructions
        tools = (await client.list_tools()).tools
        assert len(tools) == 12
        for tool in tools:
            parts = tool.input_schema["properties"].values()
            assert tool.description and all(it["description"] for it in parts)
        code = "print('a'); 6 * 7"
        assert await call(client, "run_code", code=code, **PATIENT) == ["a\n", "Result: 42"]
        bash = {"language": "bash", "code": "echo b; exit 3", **PATIENT}
        blocks = await call(client, "run_code", is_error=True, **bash)
        assert blocks == ["b\n", "Status: error, exit code 3"]


@synchronously
async def test_a_picture_comes_back_as_an_image_in_its_place():
    code = f"""
class Plot:
    def _repr_png_(self): return {PNG!r}
print('before'); display(Plot()); display(b'no picture', mime='image/png'); print('x' * 40_000)"""
    async with connect() as client:
        before, picture, false, after, note = await call(client, "run_code", code=code, **PATIENT)
    assert (before, picture, false) == ("before\n", PNG, "[A display of type image/png.]")
    assert len(after) < 33_000 and "cut" in note


@synchronously
async def test_a_sandbox_keeps_its_variables_and_a_copy_has_them():
    async with connect() as client:
        [name] = await call(client, "start_sandbox", language="python")
        cell = functools.partial(call, client, "run_code", **PATIENT)
        blocks = await cell(sandbox=name, code="n = 20; 1 / 0", is_error=True)
        assert "ZeroDivisionError" in blocks[-1]
        # The client then cancels the call, which interrupts the cell.
        sleep = {"sandbox": name, "code": "__import__('time').sleep(590)", **PATIENT}
        with pytest.raises(MCPError):
            await client.call_tool("run_code", sleep, read_timeout_seconds=1)
        [copy] = await call(client, "start_sandbox", copy_of=name)
        assert await cell(sandbox=copy, code="n += 1; n") == ["Result: 21"]
        assert await cell(sandbox=name, code="n") == ["Result: 20"]
        await call(client, "stop_sandbox", sandbox=name)
        assert "has ended" in (await cell(sandbox=name, code="n", is_error=True))[0]


@synchronously
async def test_files_of_a_project_are_edited_and_come_back_as_a_patch(tmp_path):
    (tmp_path / "notes.txt").write_text("old\n")
    async with connect("--dir", str(tmp_path)) as client:
        [name] = await call(client, "start_sandbox", language="bash")
        use = functools.partial(call, client, sandbox=name)
        await use("write_file", path="art/dot.png", base64=base64.b64encode(PNG).decode())
        assert await use("read_file", path="art/dot.png") == [PNG]
        await use("run_command", command="echo new >notes.txt", **PATIENT)
        assert await use("read_file", path="notes.txt") == ["new\n"]
        assert await use("read_file", path=".") == ["art/\nnotes.txt (4 bytes)\n"]
        assert "No such file" in (await use("read_file", path="missing", is_error=True))[0]
        listing, patch = await use("diff")
    assert "modified /workspace/notes.txt" in listing
    assert (tmp_path / "notes.txt").read_text() == "old\n"
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=tmp_path, check=True)
    assert (tmp_path / "notes.txt").read_text() == "new\n"
    assert (tmp_path / "art/dot.png").read_bytes() == PNG


@synchronously
async def test_a_clone_is_edited_in_parts_and_gives_a_clean_patch():
    async with connect() as client:
        [name] = await call(client, "start_sandbox", language="bash")
        use = functools.partial(call, client, sandbox=name)
        await use("write_file", path="app/.gitignore", text="*.log\n")
        await use("write_file", path="app/a", text="".join(f"{n}\r\n" for n in range(1, 9001)))
        await use("diff", reset=True)
        assert (await use("read_file", path="app/a"))[1] == "[Lines 1 to 5645 of 9000.]"
        edit = {"path": "app/a", "new": "x\ny"}
        assert "more than once" in (await use("edit_file", old="89", is_error=True, **edit))[0]
        await use("edit_file", old="8998\n8999", **edit)
        lines = await use("read_file", path="app/a", first_line=8998, line_count=2)
        assert lines == ["x\r\ny\r\n", "[Lines 8998 to 8999 of 9000.]"]
        command = "echo $UID $PWD {1..9000} end; >new.log"
        [output] = await use("run_command", command=command, user="root", cwd="app", **PATIENT)
        assert output.startswith("0 /workspace/app 1 2") and output.endswith("9000 end\n")
        assert "The middle is cut" in output
        [patch] = await use("diff", path="app")
        assert patch.startswith("diff --git a/a b/a") and "new.log" not in patch
        assert "new.log" in (await use("diff", everywhere=True))[0]


@synchronously
async def test_a_background_server_is_watched_asked_and_killed():
    server = """
import _socket, os
listener = _socket.socket()
listener.bind(("127.0.0.1", 8000))
listener.listen()
print("listening as", input(), flush=True)
while connection := listener._accept()[0]:
    line = os.read(connection, 9999).split(b"\\r")[0]
    os.write(connection, b"HTTP/1.1 404 Not Found\\r\\nA: b\\r\\n\\r\\n" + line)
    os.close(connection)"""
    async with connect() as client:
        [name] = await call(client, "start_sandbox", language="python")
        use = functools.partial(call, client, sandbox=name)
        await use("write_file", path="server.py", text=server)
        assert "nothing listens" in (await use("fetch_page", port=8000, is_error=True))[0]
        await use("run_command", command="exec python3 -IS server.py", background=True)
        number, command = (await use("check_job"))[0].split(": ")
        assert command == "exec python3 -IS server.py\n"
        check = functools.partial(use, "check_job", job=int(number), wait_seconds=600)
        blocks = await check(input="me\n", wait_for="me\n")
        assert blocks == ["listening as me\n", "The job is still running."]
        page = await use("fetch_page", port=8000, path="a b?c", **PATIENT)
        assert page == ["404 Not Found\na: b", "GET /a%20b?c HTTP/1.1"]
        assert await check(action="kill") == ["Signal 9 ended the job."]
        refusal = await use("install_packages", packages=["six"], is_error=True)
        assert "--allow-packages" in refusal[0]


@synchronously
async def test_a_paused_sandbox_resumes_and_a_snapshot_stays_with_its_project(tmp_path):
    def saved(*arguments):
        return subprocess.check_output([os.environ["ONCEVM_BINARY"], "saved", *arguments]).split()

    (tmp_path / "a").write_text("1\n")
    unique = f"test-{os.urandom(8).hex()}"
    async with connect("--dir", str(tmp_path)) as client:
        [name] = await call(client, "start_sandbox", language="bash")
        use = functools.partial(call, client, sandbox=name)
        await use("edit_file", path="a", old="1", new="2")
        await use("stop_sandbox", pause=True)
        both = await asyncio.gather(use("read_file", path="a"), use("save_snapshot", name=unique))
        assert both == [["2\n"], ["Saved."]]
        assert "replace" in (await use("save_snapshot", name=unique.upper(), is_error=True))[0]
    [stored] = [it for it in saved("list") if it.endswith(unique.encode())]
    try:
        async with connect() as client:
            for asked in unique, stored.decode():
                refusal = await call(client, "start_sandbox", snapshot=asked, is_error=True)
                assert "no snapshot" in refusal[0]
        async with connect("--dir", str(tmp_path)) as client:
            assert unique in client.instructions
            [name] = await call(client, "start_sandbox", snapshot=unique)
            assert (await call(client, "diff", sandbox=name))[1].endswith("-1\n+2\n")
            await call(client, "stop_sandbox", sandbox=name, pause=True)
            await call(client, "stop_sandbox", sandbox=name)
    finally:
        saved("remove", stored)


@synchronously
async def test_a_mistake_is_explained_to_the_model():
    async with connect() as client:
        for arguments, cause in [
            ({}, "missing field `code`"),
            ({"code": 1}, "code: invalid type"),
            ({"code": "", "lang": "js"}, "unknown field `lang`"),
            ({"code": "", "language": "cobol"}, "there are base, bash"),
            ({"code": "", "sandbox": "none"}, "no sandbox"),
            ({"code": "", "packages": ["six"]}, "--allow-packages"),
            ({"code": "", "memory_mib": 9000}, "above the ceiling of 8192"),
            ({"code": "", "timeout_seconds": 601}, "above the ceiling"),
        ]:
            assert cause in (await call(client, "run_code", is_error=True, **arguments))[0]
        with pytest.raises(MCPError, match="no tool"):
            await client.call_tool("nothing", {})


@synchronously
async def test_a_wide_picture_is_scaled_down_to_what_clients_take():
    code = """
import struct, zlib
def chunk(data):
    return struct.pack('>I', len(data) - 4) + data + struct.pack('>I', zlib.crc32(data))
header, rows = struct.pack('>2I5B', 20_000, 6, 8, 0, 0, 0, 0), zlib.compress(bytes(6 * 20_001))
parts = b'IHDR' + header, b'IDAT' + rows, b'IEND'
display(b'\\x89PNG\\r\\n\\x1a\\n' + b''.join(map(chunk, parts)), mime='image/png')"""
    async with connect() as client:
        [picture] = await call(client, "run_code", code=code, **PATIENT)
    assert struct.unpack(">2I", picture[16:24]) == (6667, 2)


@synchronously
async def test_a_call_that_waits_for_packages_reports_the_step(monkeypatch):
    heard = asyncio.Queue()

    async def on_progress(_progress, _total, message):
        heard.put_nowait(message)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{silent.getsockname()[1]}/simple")
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
        async with connect("--allow-packages") as client:
            await call(client, "run_code", code="", **PATIENT)
            arguments = {"code": "", "packages": ["oncevm-mcp-never-served"]}
            calling = client.call_tool("run_code", arguments, progress_callback=on_progress)
            task = asyncio.create_task(calling)
            while await heard.get() != "Downloading packages":
                pass
            task.cancel()
