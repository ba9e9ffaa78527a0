"""The adapter has the service's tenants, tokens, quotas, grants and audit log."""

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
)
from harness import DOMAIN, wait_for
from support import ECHO_SERVER, cell, create, every, printed, run


def test_a_wrong_key_is_refused():
    with pytest.raises(AuthenticationException):
        create(api_key="e2b_" + "0" * 64)
    with pytest.raises(AuthenticationException):
        every(Sandbox.list(api_key="e2b_0"))


@pytest.mark.recent
def test_a_token_is_a_key_as_it_is(service, box):
    assert Sandbox.get_info(box.sandbox_id, api_key=service.tenants["default"].token)


def test_a_tenant_sees_nothing_of_another(service, box):
    key = service.tenants["other"].key
    assert every(Sandbox.list(api_key=key)) == []
    calls = (Sandbox.get_info, Sandbox.get_metrics, Sandbox.connect, Sandbox.pause)
    for call in (*calls, Sandbox.create_snapshot):
        with pytest.raises(SandboxException, match="(?i)not found"):
            call(box.sandbox_id, api_key=key)
    with pytest.raises(SandboxNotFoundException):
        Sandbox.set_timeout(box.sandbox_id, 1, api_key=key)
    assert not Sandbox.kill(box.sandbox_id, api_key=key)
    assert box.is_running()

    with create() as mine:
        snapshot = mine.create_snapshot().snapshot_id
    assert every(Sandbox.list_snapshots(api_key=key)) == []
    with pytest.raises(SandboxException, match="404"):
        create(snapshot, api_key=key)
    assert not Sandbox.delete_snapshot(snapshot, api_key=key)
    assert Sandbox.delete_snapshot(snapshot)


def test_a_sandboxs_tokens_open_no_other(service, web_box):
    requests = [
        (49983, "GET", "/files?path=/etc/passwd", None),
        (49983, "POST", "/process.Process/List", {}),
        (49999, "POST", "/execute", {"code": "1"}),
        (49999, "GET", "/contexts", None),
        (8000, "GET", "/", None),
    ]

    def tokens(box):
        return {
            "X-Access-Token": box._envd_access_token,
            "E2B-Traffic-Access-Token": box.traffic_access_token,
        }

    def status(port, method, path, body, headers):
        headers = {"E2b-Sandbox-Id": web_box.sandbox_id, "E2b-Sandbox-Port": str(port), **headers}
        answer = service.http.request(method, service.url + path, json=body, headers=headers)
        return answer.status_code

    with create() as neighbour:
        for request in requests:
            assert status(*request, tokens(web_box)) == 200, request
            assert status(*request, tokens(neighbour)) in (401, 403), request
            assert status(*request, {}) in (401, 403), request


@pytest.mark.recent
def test_a_tenants_quota_holds(service):
    key = service.tenants["other"].key
    with create(api_key=key), pytest.raises(RateLimitException):
        create(api_key=key, retries=0)


def test_the_audit_log_has_what_a_sandbox_did_and_no_secret(service):
    with create(envs={"SECRET": "hush-hush"}) as box:
        (started,) = [it for it in service.audit() if it["event"] == "sandbox_start"][-1:]
        cell(box, ECHO_SERVER.read_text())
        run(box, "read -r audited", background=True, stdin=True).kill()
        headers = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "8000"}
        headers["E2B-Traffic-Access-Token"] = box.traffic_access_token
        service.http.get(f"{service.url}/audited", headers=headers).raise_for_status()

    def records(event):
        return [
            it
            for it in service.audit()
            if it["event"] == event and started["id"] in (it["id"], it.get("sandbox"))
        ]

    tenant = service.tenants["default"]
    assert (started["tenant"], started["image_name"]) == (tenant.name, "python")
    (start,), (spawn,), (port,) = records("start"), records("spawn"), records("port")
    assert start["code"] == ECHO_SERVER.read_text()
    assert spawn["args"][-1] == "read -r audited"
    assert (port["port"], port["method"], port["path"]) == (8000, "GET", "/audited")
    wait_for(lambda: records("sandbox_end"))
    ends = [it for it in service.audit() if (it["event"], it["id"]) == ("end", start["id"])]
    assert [it["status"] for it in ends] == ["ok"]
    for secret in ("hush-hush", tenant.key[4:], box._envd_access_token, box.traffic_access_token):
        assert secret not in str(service.audit())


def test_a_command_without_egress_is_told_how_to_grant_it(box, granted_port):
    with pytest.raises(CommandExitException) as raised:
        run(box, f": </dev/tcp/greeter.{DOMAIN}/{granted_port}")
    hint = raised.value.stderr.splitlines()[-1]
    assert hint.startswith("oncevm:")
    assert "grant" in hint


def test_a_sandbox_reaches_what_its_tenant_is_granted_unless_it_declines(
    service, box, granted_port
):
    key = service.tenants["connected"].key
    connect = f"import socket; server = socket.create_connection(('127.0.0.1', {granted_port}))"
    with create(api_key=key) as granted:
        code = f"{connect}; print(server.makefile().readline(), end='')"
        assert printed(cell(granted, code)) == "hello from the host\n"
    with create(api_key=key, allow_internet_access=False) as declined:
        assert declined.run_code(connect).error.name == "ConnectionRefusedError"
    assert box.run_code(connect).error.name == "ConnectionRefusedError"
