import pytest
from harness import DOMAIN
from support import ECHO_SERVER, cell, create, run


def by_header(box, port=8000):
    return {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": str(port)}


def by_host(box, port=8000):
    return {"Host": f"{port}-{box.sandbox_id}.anything.test"}


@pytest.mark.parametrize("route", [by_header, by_host])
def test_a_port_answers_only_to_its_token(service, web_box, route):
    def get(token, port=8000):
        headers = route(web_box, port) | ({"E2B-Traffic-Access-Token": token} if token else {})
        # The service has such a route of its own.
        return service.http.get(f"{service.url}/v1/sandboxes?a=b%20c", headers=headers)

    token = web_box.traffic_access_token
    answer = get(token)
    assert answer.status_code == 200
    assert answer.text.startswith("GET /v1/sandboxes?a=b%20c HTTP/1.1\r\n")
    assert token not in answer.text

    assert get(None).status_code in (401, 403)
    assert get("0" * len(token)).status_code in (401, 403)
    assert get(token, port=8001).status_code == 502


def test_a_domain_alone_reaches_the_api_the_sandbox_and_its_ports(public_service, monkeypatch):
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
        monkeypatch.delenv(name, raising=False)
    for name, value in public_service.variables.items():
        monkeypatch.setenv(name, value)
    http = public_service.http

    with create() as box:
        assert run(box, "echo 42 >answer").exit_code == 0
        assert http.get(box.download_url("answer")).text == "42\n"
        cell(box, ECHO_SERVER.read_text())
        host = box.get_host(8000)
        assert host.startswith(f"8000-{box.sandbox_id}.{DOMAIN}:")
        assert http.get(f"https://{host}/page").text.startswith("GET /page ")
        # Public ports do not include the adapter's own.
        assert http.get(f"https://{box.get_host(49983)}/files?path=answer").status_code == 401
        execute = f"https://{box.get_host(49999)}/execute"
        assert http.post(execute, json={"code": "1"}).status_code == 401
    assert http.get(f"https://{host}/page").status_code == 502
