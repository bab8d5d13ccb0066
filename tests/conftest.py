import os
import time
import uuid
from types import SimpleNamespace

import pytest
import trustme
from commands import command_line

from benchmarks.fleet.servers import Postgres, Redis


def pytest_configure():
    # Test processes share the cores, and a pool of BLAS threads in each would mostly spin. Children inherit this.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")


def pytest_make_parametrize_id(val, argname):
    """Every test process must find the same names, and bytes such as gzip's hold the time."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session", autouse=True)
def _no_settings_from_outside(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("RAGTUNE_")]:
            patch.delenv(name)
        patch.setenv("RAGTUNE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def postgres():
    with Postgres(["fsync=off"]) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture(params=["embedded", "fleet"])
def stack_urls(request):
    """An empty database and broker on each stack, as keyword arguments of `Settings`."""
    if request.param == "embedded":
        yield {}
        return
    postgres, redis_server = request.getfixturevalue("postgres"), request.getfixturevalue("redis_server")
    name = f"test_{uuid.uuid4().hex}"
    postgres.execute(f"CREATE DATABASE {name}")
    with redis_server.client() as client:
        client.flushall()
    yield {"database_url": postgres.url(name), "broker_url": redis_server.url}
    postgres.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def certificates(tmp_path):
    """A private CA, and its certificate for 127.0.0.1 alone."""
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    parts = {"ca": authority.cert_pem, "cert": issued.cert_chain_pems[0], "key": issued.private_key_pem}
    parts |= {"both": issued.private_key_and_cert_chain_pem, "other_ca": trustme.CA().cert_pem}
    for name, part in parts.items():
        part.write_to_path(tmp_path / f"{name}.pem")
    return SimpleNamespace(**{name: tmp_path / f"{name}.pem" for name in parts})


def _until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


@pytest.fixture(scope="session")
def until():
    """Poll a function until it gives something true, and return that."""
    return _until


@pytest.fixture
def cli(tmp_path):
    with command_line(tmp_path) as commands:
        yield commands
