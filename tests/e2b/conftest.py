import os
import socketserver
import subprocess
from unittest import mock

import pytest
from harness import DOMAIN, closed_network, listening
from support import ECHO_SERVER, Tenant, cell, create, start_service


def pytest_addoption(parser):
    text = "run every test over TLS, with E2B_DOMAIN in place of the two URLs"
    parser.addoption("--by-host", action="store_true", help=text)


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A wildcard for DOMAIN, which the clients trust. Its key has the further suffix .key."""
    path = tmp_path_factory.mktemp("tls") / "certificate"
    command = f"""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2
        -subj /CN={DOMAIN} -addext subjectAltName=DNS:*.{DOMAIN}
        -addext basicConstraints=critical,CA:FALSE""".split()
    subprocess.run([*command, "-out", path, "-keyout", f"{path}.key"], check=True)
    # The SDKs read these once, at their first request.
    trust = {"SSL_CERT_FILE": str(path), "NODE_EXTRA_CA_CERTS": str(path)}
    with closed_network(), mock.patch.dict(os.environ, trust):
        yield path


@pytest.fixture(scope="session")
def granted_port():
    """Of a server on the host, which only the tenant `connected` is granted."""

    class Greeter(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"hello from the host\n")

    with listening(Greeter) as port:
        yield port


@pytest.fixture(scope="session", autouse=True)
def service(request, tmp_path_factory, certificate, granted_port):
    tenants = {
        "default": Tenant("allow_builds = true"),
        "other": Tenant("max_sandboxes = 1"),
        "connected": Tenant('grants = ["greeter"]'),
    }
    settings = [f'grants.greeter.egress = ["127.0.0.1:{granted_port}"]']
    tls = certificate if request.config.getoption("--by-host") else None
    with (
        start_service(tmp_path_factory.mktemp("service"), settings, tenants, tls) as service,
        mock.patch.dict(os.environ, service.variables),
    ):
        yield service


@pytest.fixture(scope="session")
def public_service(tmp_path_factory, certificate):
    """A second one, with TLS, whose sandboxes' ports need no token."""
    directory, settings = tmp_path_factory.mktemp("public"), ["e2b.public_ports = true"]
    with start_service(directory, settings, {"default": Tenant()}, certificate) as service:
        yield service


@pytest.fixture(scope="session")
def box(service):
    """The sandbox of every test that leaves it running."""
    with create(envs={"FROM_SANDBOX": "sandbox"}) as box:
        yield box


@pytest.fixture(scope="session")
def web_box(box):
    cell(box, ECHO_SERVER.read_text())
    return box


@pytest.fixture
def directory(box, request):
    path = f"/home/user/{request.node.originalname}"
    box.files.make_dir(path)
    return path
