"""Runs javascript/sdk.test.mjs against the same services."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ECHO_SERVER


@pytest.mark.parametrize("weight", ["light", pytest.param("heavy", marks=pytest.mark.heavy)])
def test_the_javascript_sdks(service, public_service, granted_port, tmp_path, weight):
    for image in {"light": ["bash"], "heavy": ["base", "code-interpreter"]}[weight]:
        service.prepare(image)
    # A module finds its packages only above itself.
    script = shutil.copy(Path(__file__).with_name("javascript") / "sdk.test.mjs", tmp_path)
    (tmp_path / "node_modules").symlink_to(os.environ["ONCEVM_NODE_MODULES"])
    settings = {
        "weight": weight,
        "url": service.url,
        "keys": {name: it.key for name, it in service.tenants.items()},
        "byDomain": public_service.variables,
        "grantedPort": granted_port,
        "echoServer": ECHO_SERVER.read_text(),
    }
    command = ["node", "--test-reporter=spec", script, json.dumps(settings)]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0
