"""What a task may say about its sandboxes."""

import tomllib
from pathlib import Path
from typing import cast

from inspect_ai.util import ComposeConfig, is_dockerfile
from pydantic import BaseModel, ConfigDict

from .._requests import Machine


class OncevmConfig(BaseModel):
    """The sandbox of each sample. What is left out is as the image has it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    image: str = "python"
    """An image of the service, or `docker://REFERENCE`."""
    memory_mib: int | None = None
    vcpus: int | None = None
    disk_mib: int | None = None
    packages: tuple[str, ...] = ()
    grants: tuple[str, ...] = ()
    user: str | None = None
    cwd: str | None = None
    env: dict[str, str] = {}

    def __hash__(self) -> int:
        # Inspect keys its setups by their config, and a dict has no hash.
        return hash((self.image, frozenset(self.env.items())))


def machine(config: OncevmConfig) -> Machine:
    size = config.model_dump(include={"memory_mib", "vcpus", "disk_mib"}, exclude_none=True)
    return cast(Machine, size)


def resolve(config: BaseModel | str | None) -> OncevmConfig:
    """Accepts an `OncevmConfig`, a TOML file of its fields, or the name of an image."""
    if config is None:
        return OncevmConfig()
    if isinstance(config, OncevmConfig):
        return config
    if isinstance(config, str):
        return _from_text(config)
    if isinstance(config, ComposeConfig):
        raise _compose_refusal("a ComposeConfig")
    raise ValueError(f"oncevm takes an OncevmConfig as its config, not {type(config).__name__}")


def _from_text(text: str) -> OncevmConfig:
    if text.startswith("docker://"):
        return OncevmConfig(image=text)
    path = Path(text)
    if is_dockerfile(text):
        raise ValueError(
            f"oncevm does not build the Dockerfile {path} for a task. On the service's host, run "
            f"`oncevm image build --dockerfile {path.name} --name NAME`, and then use "
            '`--sandbox oncevm:NAME` or sandbox=("oncevm", "NAME")'
        )
    if path.suffix in (".yaml", ".yml"):
        raise _compose_refusal(f"the compose file {path}")
    if path.suffix == ".toml":
        try:
            return OncevmConfig.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
        except ValueError as error:
            raise ValueError(f"{path} is not a valid config for oncevm: {error}") from error
    # Inspect turns a name into a path if the task's directory has something of that name.
    return OncevmConfig(image=path.name if path.is_absolute() and path.exists() else text)


def _compose_refusal(what: str) -> ValueError:
    return ValueError(
        f"oncevm cannot use {what}, since a sample has one VM. Name its image instead, with "
        '`--sandbox oncevm:docker://IMAGE` or sandbox=("oncevm", "docker://IMAGE"), and give '
        "its size, user and variables in an oncevm.inspect.OncevmConfig"
    )
