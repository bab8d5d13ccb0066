from pathlib import Path

import pytest

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that keep_release.py wrote for an earlier version."""
    return request.param


@pytest.fixture(params=RELEASES[1:], ids=lambda folder: folder.name)
def second_or_later(request):
    """For what release 0.1.0 did not have."""
    return request.param
