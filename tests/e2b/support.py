"""A service with tenants, and the calls that most tests make."""

import contextlib
import hashlib
import json
import secrets
from pathlib import Path

import httpx
from e2b_code_interpreter import Sandbox
from harness import DOMAIN, LONG_TIMEOUT, serving, variables

ECHO_SERVER = Path(__file__).with_name("echo_server.py")


class Tenant:
    def __init__(self, settings=""):
        # The store outlives the service, and with it whatever an interrupted run has saved.
        self.name = f"e2b-{secrets.token_hex(4)}"
        self.token = f"oncevm_{secrets.token_hex(32)}"
        self.key = self.token.replace("oncevm_", "e2b_")
        digest = hashlib.sha256(self.token.encode()).hexdigest()
        self.settings = [f"[tenants.{self.name}]", f'token_sha256 = ["{digest}"]', settings]


class Service:
    def __init__(self, port, tls, tenants, directory, http):
        self.tenants, self.directory, self.http = tenants, directory, http
        key = tenants["default"].key
        if tls:
            self.url = f"https://api.{DOMAIN}:{port}"
            self.variables = {"E2B_DOMAIN": f"{DOMAIN}:{port}", "E2B_API_KEY": key}
        else:
            self.url = f"http://127.0.0.1:{port}"
            self.variables = variables(self.url, key)

    def native(self, method, path, tenant="default", **options):
        """Calls oncevm's own API."""
        headers = {"Authorization": f"Bearer {self.tenants[tenant].token}"}
        return self.http.request(method, f"{self.url}/v1/{path}", headers=headers, **options)

    def prepare(self, image):
        """Waits for a snapshot, which the rig has to make for itself."""
        answer = self.native("POST", "prepare", json={"language": image}, timeout=None)
        assert answer.is_success, answer.text
        return image

    def audit(self):
        # The last line may be incomplete.
        lines = (self.directory / "audit.jsonl").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    def remove_saved(self):
        for tenant in self.tenants:
            for kind, key in [("sandboxes", "id"), ("snapshots", "name")]:
                for it in self.native("GET", kind, tenant).json()[kind]:
                    self.native("DELETE", f"{kind}/{it[key]}", tenant)


@contextlib.contextmanager
def start_service(directory, settings, tenants, certificate=None):
    # Each tenant's own snapshot would take a boot.
    lines = ["pools.python = 1", "executor.share_snapshots = true", "executor.warm_on_use = 0"]
    lines += ['audit.path = "audit.jsonl"', *settings]
    if certificate:
        lines += [f'tls.certificate = "{certificate}"', f'tls.key = "{certificate}.key"']
    lines += [line for tenant in tenants.values() for line in tenant.settings]
    with serving(directory, lines) as port, httpx.Client(timeout=LONG_TIMEOUT) as http:
        service = Service(port, bool(certificate), tenants, directory, http)
        try:
            yield service
        finally:
            service.remove_saved()


def create(template="python", **options):
    return Sandbox.create(template, **{"timeout": 3600, "request_timeout": LONG_TIMEOUT, **options})


def run(box, command, **options):
    return box.commands.run(command, timeout=LONG_TIMEOUT, **options)


def cell(box, code, **options):
    """Runs code that must succeed. A cell is far quicker than a command, which starts bash."""
    execution = box.run_code(code, timeout=LONG_TIMEOUT, **options)
    assert execution.error is None, execution.error
    return execution


def printed(execution):
    return "".join(execution.logs.stdout)


def every(paginator):
    items = []
    while paginator.has_next:
        items += paginator.next_items()
    return items


def read_until(handle, text):
    """Returns a command's or a terminal's output as far as `text`, and leaves it connected."""
    seen = ""
    for stdout, stderr, terminal in handle:
        seen += stdout or stderr or terminal.decode(errors="replace")
        if text in seen:
            return seen
    raise AssertionError(f"it ended without {text!r}: {seen!r}")
