import contextlib

import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, wait_for_file
from harness import LONG_TIMEOUT
from support import cell, create, printed, run


def build(template, name, **options):
    # Older SDKs ask for two processors unless they are told otherwise.
    return Template.build(template, name, cpu_count=1, memory_mb=256, **options)


@contextlib.contextmanager
def built(template, name, **options):
    try:
        yield build(template, name, request_timeout=LONG_TIMEOUT, **options)
    finally:
        # This is the route that deletes a template, and older SDKs have no other name for it.
        Sandbox.delete_snapshot(name)


@pytest.fixture(scope="module")
def greeter(tmp_path_factory):
    context, logs = tmp_path_factory.mktemp("context"), []
    (context / "app").mkdir()
    (context / "app/name.txt").write_text("world\n")
    start = 'read -r name </opt/app/name.txt; echo "$$ $GREETING $name" >/tmp/started'
    template = (
        Template(file_context_path=context)
        .from_template("python")
        .copy("app", "/opt/app")
        .set_envs({"GREETING": "hello"})
        .set_start_cmd(f"{start}; exec sleep infinity", wait_for_file("/tmp/started"))
    )
    assert not Template.exists("greeter")
    with built(template, "greeter", on_build_logs=logs.append):
        yield "\n".join(it.message for it in logs)
    assert not Template.exists("greeter")


def test_a_template_has_its_files_variables_and_running_start_command(greeter):
    assert "COPY" in greeter
    assert Template.exists("greeter")
    with create("greeter") as box:
        pid, *words = box.files.read("/tmp/started").split()
        assert words == ["hello", "world"]
        code = f"import os; print(os.path.exists('/proc/{pid}'), os.getenv('GREETING'))"
        assert printed(cell(box, code)) == "True hello\n"


def test_a_template_belongs_to_its_tenant(service, greeter):
    key = service.tenants["other"].key
    assert not Template.exists("greeter", api_key=key)
    with pytest.raises(SandboxException, match="404"):
        create("greeter", api_key=key)


def test_a_build_names_the_setting_that_would_allow_it(service, granted_port):
    with pytest.raises(BuildException, match="allow_builds"):
        build(Template().from_template("python"), "no", api_key=service.tenants["other"].key)
    with pytest.raises(BuildException, match="allow_registry_images"):
        build(Template().from_image(f"127.0.0.1:{granted_port}/image"), "no")


def test_a_build_names_a_missing_base():
    with pytest.raises(BuildException, match="no-such-base"):
        build(Template().from_template("no-such-base"), "no")


@pytest.mark.heavy
def test_a_template_runs_steps_on_an_earlier_one(greeter):
    template = (
        Template()
        .from_template("greeter")
        .set_user("root")
        .set_workdir("/opt/app")
        .run_cmd('echo "$(id -u) $(cat name.txt)" >made')
        .set_user("user")
    )
    with built(template, "derived"), create("derived") as box:
        assert run(box, "whoami; pwd; cat made").stdout == "user\n/opt/app\n0 world\n"


@pytest.mark.heavy
def test_a_failing_step_fails_the_build_with_its_output():
    logs = []
    template = Template().from_template("python").run_cmd("echo $((6 * 7)) went wrong; exit 3")
    with pytest.raises(BuildException, match=r"\b3\b") as raised:
        build(template, "broken", on_build_logs=logs.append)
    assert "42 went wrong" in "\n".join([str(raised.value), *(it.message for it in logs)])
