"""What the adapter lacks is refused by name, and never ignored."""

import e2b
import pytest
from e2b import Sandbox, SandboxException, Template, Volume
from harness import DOMAIN
from support import create, every

HOST = f"greeter.{DOMAIN}"
IAM = {"tokens": {"name": {"audience": HOST, "token_type": "JWT-SVID"}}}


def refused(name):
    # The SDKs' exceptions have no common base.
    return pytest.raises(Exception, match=rf"(?is)^(400|501): .*{name}")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("volume", {"volume_mounts": {"/mnt": "data"}}),
        ("mcp", {"mcp": {"time": {}}}),
        ("allowOut", {"network": {"allow_out": [HOST]}}),
        ("rules", {"network": {"rules": {HOST: [{"transform": {"headers": {"A": "b"}}}]}}}),
        pytest.param("iam", {"iam": IAM}, marks=pytest.mark.recent),
    ],
)
def test_an_option_of_a_sandbox(name, options):
    with refused(name):
        create(metadata={"refused": name}, **options)
    assert not any("refused" in it.metadata for it in every(Sandbox.list()))


def test_a_later_allow_list(box):
    with refused("allowOut"):
        box.update_network({"allow_out": [HOST]})


def test_volumes():
    for call in (Volume.list, lambda: Volume.create("data")):
        with refused("volume"):
            call()


@pytest.mark.recent
def test_secrets():
    with refused("secret"):
        e2b.Secret.create("name", "value")


def test_tags():
    for call in (Template.assign_tags, Template.remove_tags):
        with refused("tag"):
            call("python", "stable")
    with refused("tag"):
        Template.get_tags("python")


def test_an_unknown_template():
    with pytest.raises(SandboxException, match="404.*no-such-template"):
        create("no-such-template")
