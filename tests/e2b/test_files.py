import asyncio
import io
import random

import pytest
from e2b import (
    AsyncSandbox,
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
)
from harness import LONG_TIMEOUT, wait_for
from support import cell


def test_text_and_bytes_are_written_and_read(box, directory):
    written = box.files.write(f"{directory}/new/é &?.txt", "first, and longer")
    assert (written.name, written.type) == ("é &?.txt", FileType.FILE)
    box.files.write(written.path, "ünïcode\r\n")
    assert box.files.read(written.path.removeprefix("/home/user/")) == "ünïcode\r\n"

    data, path = random.randbytes(200_000), f"{directory}/bytes"
    box.files.write(path, io.BytesIO(data))
    assert b"".join(box.files.read(path, format="stream")) == data
    box.files.write(path, data[::-1], gzip=True)
    assert box.files.read(path, format="bytes", gzip=True) == data[::-1]

    files = {f"{directory}/empty": "", f"{directory}/deep/er/file": "--\r\n--"}
    written = box.files.write_files([{"path": path, "data": it} for path, it in files.items()])
    assert {it.path: box.files.read(it.path) for it in written} == files


def test_entries_are_made_listed_moved_and_removed(box, directory):
    assert box.files.make_dir(f"{directory}/a/b")
    assert not box.files.make_dir(f"{directory}/a/b")
    box.files.write(f"{directory}/a/b/file", "12345")

    def listed(depth):
        entries = box.files.list(directory, depth)
        return [(it.path.removeprefix(directory), it.type) for it in entries]

    assert listed(1) == [("/a", FileType.DIR)]
    assert listed(3) == [("/a", FileType.DIR), ("/a/b", FileType.DIR), ("/a/b/file", FileType.FILE)]

    moved = box.files.rename(f"{directory}/a/b/file", f"{directory}/moved")
    assert (moved.name, moved.size, moved.mode) == ("moved", 5, 0o644)
    assert (moved.owner, moved.group, moved.permissions) == ("user", "user", "-rw-r--r--")
    box.files.remove(f"{directory}/a")
    assert not box.files.exists(f"{directory}/a")
    assert listed(3) == [("/moved", FileType.FILE)]


def test_files_have_owners_links_and_metadata(box, directory):
    path = f"{directory}/file"
    box.files.write(path, "root's", user="root", metadata={"origin": "test"})
    info = box.files.get_info(path)
    assert (info.owner, info.metadata) == ("root", {"origin": "test"})
    cell(box, f"import os; os.symlink({path!r}, '{directory}/link')")
    assert box.files.get_info(f"{directory}/link").symlink_target == path
    assert box.files.read(f"{directory}/link") == "root's"


def test_a_wrong_path_raises_what_clients_expect(box, directory):
    for call in (box.files.read, box.files.get_info, box.files.list, box.files.watch_dir):
        with pytest.raises(FileNotFoundException):
            call(f"{directory}/missing")
    with pytest.raises(InvalidArgumentException):
        box.files.read(directory)


def test_a_signed_url_allows_one_operation_on_one_path_until_it_expires(service, box, directory):
    path, http = f"{directory}/signed", service.http
    upload = box.upload_url(path, use_signature_expiration=LONG_TIMEOUT)
    assert http.post(upload, files={"file": b"by URL"}).status_code == 200
    download = box.download_url(path)
    assert http.get(download).content == b"by URL"

    assert http.get(upload).status_code == 401
    assert http.post(download, files={"file": b"changed"}).status_code == 401
    assert http.get(download.replace("%2Fsigned", "%2Fother")).status_code == 401
    assert http.get(box.download_url(path, use_signature_expiration=-60)).status_code == 401
    assert box.files.read(path) == "by URL"


def test_a_watcher_is_polled(box, directory):
    box.files.make_dir(f"{directory}/below")
    watcher, seen = box.files.watch_dir(directory, recursive=True), set()
    box.files.write(f"{directory}/below/file", "text")
    cell(box, f"import os; os.chmod('{directory}/below/file', 0o600)")
    box.files.rename(f"{directory}/below/file", f"{directory}/moved")
    box.files.remove(f"{directory}/moved")

    def removed():
        seen.update((it.name, it.type.value) for it in watcher.get_new_events())
        return ("moved", "remove") in seen

    wait_for(removed)
    assert seen >= {("below/file", it) for it in ("create", "write", "chmod", "rename")}
    assert ("moved", "create") in seen
    assert watcher.get_new_events() == []
    watcher.stop()


def test_a_watch_is_streamed(box, directory):
    async def first_event():
        same, events = await AsyncSandbox.connect(box.sandbox_id), asyncio.Queue()
        await same.files.make_dir(f"{directory}/below")
        watch = await same.files.watch_dir(directory, events.put_nowait, timeout=LONG_TIMEOUT)
        await same.files.write(f"{directory}/below/unwatched", "text")
        await same.files.write(f"{directory}/file", "text")
        try:
            return await asyncio.wait_for(events.get(), LONG_TIMEOUT)
        finally:
            await watch.stop()

    event = asyncio.run(first_event())
    assert (event.name, event.type) == ("file", FilesystemEventType.CREATE)
