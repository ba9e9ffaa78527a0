"""A service without tokens, which the three variables point at."""

import functools
import http.server
import os
from unittest import mock

import httpx
import pytest
from harness import closed_network, listening, serving, variables


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    """The directory of a web server that sandboxes may reach, and its address."""
    directory = tmp_path_factory.mktemp("wheels")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with listening(handler) as port:
        yield directory, f"127.0.0.1:{port}"


@pytest.fixture(scope="session", autouse=True)
def service(tmp_path_factory, wheels):
    """Its URL."""
    settings = ["pools.python = 1", f'grants.wheels.egress = ["{wheels[1]}"]']
    with closed_network(), serving(tmp_path_factory.mktemp("service"), settings) as port:
        url = f"http://127.0.0.1:{port}"
        with mock.patch.dict(os.environ, variables(url)):
            yield url


@pytest.fixture
def prepare(service):
    """Waits for an image's snapshot, which the rig has to make for itself."""

    def prepare(image):
        answer = httpx.post(f"{service}/v1/prepare", json={"language": image}, timeout=None)
        assert answer.is_success, answer.text

    return prepare
