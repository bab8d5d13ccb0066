import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import trustme

from benchmarks.fleet.servers import Postgres, Redis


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


class CommandLine:
    """The installed `ragtune`, with a home of its own, in a folder whose files must not shadow our packages."""

    def __init__(self, root):
        self.folder, self.home = root / "my work", root / "ragtune home"
        self.folder.mkdir()
        for name in ("db", "service", "tuner", "wire", "workers"):
            (self.folder / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
        self.started = []

    def start(self, *arguments, **environment):
        command = [Path(sys.executable).with_name("ragtune"), *map(str, arguments)]
        environment = {**os.environ, "RAGTUNE_HOME": str(self.home), **environment}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.started.append(subprocess.Popen(command, cwd=self.folder, env=environment, process_group=0, **pipes))
        return self.started[-1]

    def run(self, *arguments, status=0, **environment):
        return self.finish(self.start(*arguments, **environment), status)

    def finish(self, process, status=0):
        out, err = process.communicate(timeout=600)
        assert process.returncode == status, err
        assert "Traceback" not in err
        return subprocess.CompletedProcess(process.args, status, out, err)

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def write(self, name, value):
        (self.folder / name).write_text(value if isinstance(value, str) else json.dumps(value))
        return name

    def serve(self, *arguments, **environment):
        """Start `ragtune serve`, and return the process and its URL."""
        process = self.start("serve", "--port", 0, *arguments, **environment)
        line = next(line for line in process.stderr if "serving at" in line)
        return process, line.split("serving at ")[1].split()[0]

    def processes(self):
        """Whatever still runs under this home."""
        everything = psutil.process_iter(["environ"])
        return [one for one in everything if (one.info["environ"] or {}).get("RAGTUNE_HOME") == str(self.home)]


@pytest.fixture
def cli(tmp_path):
    command_line = CommandLine(tmp_path)
    yield command_line
    for process in command_line.started:
        with process:
            process.kill()
