"""The real service on loopback, and each kind of client for it."""

import asyncio
import contextlib
import hashlib
import inspect
import os
import re
import subprocess
import time

import httpx
import oncevm
import pytest

TENANTS = {"default": "", "other": "", "hasty": "runs_per_second = 0.2\nburst = 1"}


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """Its URL. Each tenant's token is its name."""
    settings = ["ceilings.request_bytes = 1_000_000"]
    with serving(tmp_path_factory.mktemp("service"), settings, TENANTS) as url:
        yield url


@contextlib.contextmanager
def serving(directory, lines, tenants):
    config, log = directory / "oncevm.toml", directory / "log"
    # Each tenant's own snapshot would take a boot.
    lines = ["pools.python = 1", "executor.share_snapshots = true", *lines]
    for name, settings in tenants.items():
        digest = hashlib.sha256(name.encode()).hexdigest()
        lines += [f"[tenants.{name}]", f'token_sha256 = ["{digest}"]', settings]
    config.write_text("\n".join(lines))
    command = [os.environ["ONCEVM_BINARY"], "serve", "--listen", "127.0.0.1:0", "--config", config]
    env = {name: it for name, it in os.environ.items() if not name.startswith("OTEL_")}
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr, env=env) as server:
        try:
            wait_for(lambda: server.poll() is not None or ": ready\n" in log.read_text())
            assert server.poll() is None, log.read_text()
            yield re.search(r"http://\S+", log.read_text())[0]
        finally:
            server.kill()


def wait_for(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def metric(service, series):
    text = httpx.get(f"{service}/metrics", trust_env=False).text
    found = re.search(rf"^oncevm_{re.escape(series)} (\S+)$", text, re.MULTILINE)
    return float(found[1]) if found else 0


class Awaited:
    """Makes an object of the asynchronous client block, so that one test serves both."""

    def __init__(self, inner, runner):
        self._inner, self._runner = inner, runner

    def _settle(self, value):
        async def wait():
            return await value

        if inspect.isawaitable(value):
            return self._settle(self._runner.run(wait()))
        if isinstance(value, list):
            return [self._settle(it) for it in value]
        kinds = ("__aenter__", "__anext__")
        if isinstance(value, oncevm.AsyncProcess) or any(hasattr(value, it) for it in kinds):
            return Awaited(value, self._runner)
        return value

    def __getattr__(self, name):
        found = getattr(self._inner, name)
        if not callable(found):
            return found
        return lambda *args, **options: self._settle(found(*map(asynchronous, args), **options))

    def __enter__(self):
        return self._settle(self._inner.__aenter__())

    def __exit__(self, *error):
        return self._settle(self._inner.__aexit__(*error))

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._settle(anext(self._inner))
        except StopAsyncIteration:
            raise StopIteration from None


def asynchronous(argument):
    async def pieces():
        for piece in argument:
            yield piece

    return pieces() if hasattr(argument, "__next__") else argument


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    with asyncio.Runner() as runner, contextlib.ExitStack() as clients:

        def connect(url=None, **options):
            if request.param == "blocking":
                return clients.enter_context(oncevm.Client(url, **options))
            return clients.enter_context(Awaited(oncevm.AsyncClient(url, **options), runner))

        yield connect


@pytest.fixture
def client(connect, service):
    return connect(service, token="default")
