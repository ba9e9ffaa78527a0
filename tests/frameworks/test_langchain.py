"""LangChain's own suite for sandboxes, through its adapter for E2B."""

import e2b
import pytest
from harness import LONG_TIMEOUT
from langchain_e2b import E2BSandbox
from langchain_tests.integration_tests import SandboxIntegrationTests


class TestSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with e2b.Sandbox.create("python", timeout=86_400, request_timeout=LONG_TIMEOUT) as box:
            yield E2BSandbox(sandbox=box)
