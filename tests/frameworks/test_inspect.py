"""The provider for Inspect AI: Inspect's own checks of a sandbox, and whole evaluations."""

import asyncio
import subprocess
import sys

import anyio
import inspect_ai
import oncevm
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import ComposeConfig, OutputLimitExceededError, SandboxEnvironmentSpec
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.limits import override_max_exec_output_size
from oncevm.inspect import OncevmConfig
from oncevm.inspect import OncevmSandboxEnvironment as Provider

# Three checks make an account, and the image has no tools for that.
ACCOUNT_TOOLS = {
    "adduser": 'for name; do :; done; echo "$name:x:2000:2000::/tmp:/bin/sh" >>/etc/passwd',
    "userdel": 'exec sed -i "/^$2:/d" /etc/passwd',
}


@pytest.fixture(scope="module")
def client(service):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONCEVM_URL", service)
        with oncevm.Client() as client:
            yield client


def sandboxes_of(client, task):
    return [it for it in client.sandboxes() if it.labels.get("inspect_task") == task]


class TestInOneSandbox:
    @pytest.fixture(scope="class")
    @staticmethod
    def check(client):
        """Runs an async function that takes the sandbox."""
        with asyncio.Runner() as runner:
            environments = runner.run(Provider.sample_init("checks", None, {}))
            try:
                [box] = sandboxes_of(client, "checks")
                for name, line in ACCOUNT_TOOLS.items():
                    script = f"#!/bin/sh\n{line}\n"
                    box.write_file(f"/usr/sbin/{name}", script, mode=0o755, user="root")
                yield lambda function: runner.run(function(environments["default"]))
            finally:
                runner.run(Provider.sample_cleanup("checks", None, environments, False))

    @pytest.mark.parametrize("name", self_check.__all__)
    def test_self_check(self, check, name):
        check(getattr(self_check, name))

    def test_what_a_model_gets_wrong_is_a_failed_command(self, check):
        assert "/workspace/missing" in check(lambda it: it.exec(["true"], cwd="missing")).stderr
        assert "NUL" in check(lambda it: it.exec(["echo", "\0"])).stderr
        assert check(lambda it: it.exec(["missing"], timeout=86_400)).returncode == 127

    def test_output_over_the_limit_is_an_error_that_has_its_start(self, check):
        async def overflow(environment):
            with override_max_exec_output_size(3):
                await environment.exec(["echo", "abcdef"])

        with pytest.raises(OutputLimitExceededError) as error:
            check(overflow)
        assert error.value.truncated_output == "abc"


def test_an_evaluation_uses_the_bash_tool(client, tmp_path):
    outputs = [
        ModelOutput.for_tool_call("mockllm", "bash", {"command": 'echo "$(<n) $UNIT $EUID $PWD"'}),
        ModelOutput.from_content("mockllm", "done"),
    ]
    for output in outputs:
        # Else the mock counts tokens, and downloads a tokenizer for that.
        output.usage = ModelUsage()
    config = OncevmConfig(user="root", cwd="/tmp", env={"UNIT": "apples"})
    task = inspect_ai.Task(
        name="apples",
        dataset=[Sample(input="How many?", files={"n": "42"})],
        solver=[use_tools(bash()), generate()],
        sandbox=SandboxEnvironmentSpec("oncevm", config),
    )
    model = get_model("mockllm/model", custom_outputs=outputs)
    [log] = inspect_ai.eval(task, model=model, log_dir=str(tmp_path), display="none")
    assert log.status == "success", log.error
    log = read_eval_log(log.location)
    assert [it.text for it in log.samples[0].messages if it.role == "tool"] == [
        "42 apples 0 /tmp\n"
    ]
    assert log.eval.sandbox.config == config
    assert sandboxes_of(client, "apples") == []


def test_a_sandbox_is_renewed_until_its_sample_is_interrupted(client, monkeypatch):
    monkeypatch.setattr("oncevm.inspect._lease._RENEWALS_PER_TERM", 1000)

    async def sample():
        environments = await Provider.sample_init("interrupted", "python", {})
        [box] = sandboxes_of(client, "interrupted")
        box.extend(lifetime_ms=100_000)
        with anyio.fail_after(90):
            while box.expires_in_ms <= 100_000:
                await asyncio.sleep(0.05)
                box.refresh()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await Provider.sample_cleanup("interrupted", "python", environments, True)

    asyncio.run(sample())
    assert sandboxes_of(client, "interrupted") == []


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ("task/Dockerfile", "task/Dockerfile.*oncevm image build --dockerfile Dockerfile"),
        ("task/compose.yaml", "task/compose.yaml.*oncevm:docker://IMAGE"),
        (ComposeConfig(services={}), "ComposeConfig.*oncevm:docker://IMAGE"),
        ("docker://example.invalid/app:1", "allow_registry_images"),
        ("misspelt.toml", "(?s)misspelt.toml.*memroy_mib"),
        ("large.toml", "machine.vcpus"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(
    client, tmp_path, monkeypatch, config, advice
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "misspelt.toml").write_text("memroy_mib = 512")
    (tmp_path / "large.toml").write_text("vcpus = 1000")
    with pytest.raises((ValueError, oncevm.Problem), match=advice):
        asyncio.run(Provider.task_init("refused", config))


def test_the_client_does_not_import_inspect_and_inspect_finds_the_provider():
    code = """
import sys, oncevm
assert "inspect_ai" not in sys.modules
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
registry_find_sandboxenv("oncevm")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
