from contextlib import ExitStack

import httpx
import pytest

import ragtune
from service.embedded.stack import running
from service.settings import Settings


@pytest.fixture
def laptop(rig, tmp_path, template):
    """A second service, on SQLite."""
    with ExitStack() as cleanup:
        settings = Settings(tmp_path / "laptop", lease_seconds=600)
        stack = cleanup.enter_context(running(settings, search=False, worker=False))
        http = cleanup.enter_context(httpx.Client(base_url=stack.url, trust_env=False, timeout=60))
        yield type(rig)(stack, http, cleanup.enter_context(ragtune.Client(stack.url)), template, cleanup)
