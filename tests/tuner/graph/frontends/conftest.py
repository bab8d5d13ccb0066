import pytest
from originals import made


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    return made(tmp_path_factory, "usual")


@pytest.fixture(scope="session")
def more_originals(tmp_path_factory):
    return made(tmp_path_factory, "full")


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    return made(tmp_path_factory, "families", "make_families")
