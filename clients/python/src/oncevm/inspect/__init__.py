"""The sandbox provider `oncevm` for Inspect AI, which finds it through an entry point."""

from ._config import OncevmConfig
from ._provider import OncevmSandboxEnvironment

__all__ = ["OncevmConfig", "OncevmSandboxEnvironment"]
