"""The compose file's own commands, settings and health checks, run as processes.

Only what a container would give differs: host names become loopback, and ports and folders become private ones.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

import ragtune
from benchmarks.fleet.servers import Postgres, free_port, program
from service.cli import main

ROOT = Path(__file__).parents[2]
PASSWORDS = {"POSTGRES_PASSWORD": "0a1b2c3d", "REDIS_PASSWORD": "4e5f6a7b"}
WORKLOAD = {"operator": {"kind": "linear", "in_features": 8, "out_features": 16}, "shapes": {"lengths": [3, 9]}}


def compose_config(variables, *overrides):
    files = [part for name in ("docker-compose.yml", *overrides) for part in ("-f", name)]
    environment = {"PATH": os.environ["PATH"], **variables}
    with tempfile.NamedTemporaryFile() as empty:  # In place of a .env of the developer's own.
        command = [program("docker-compose"), "--env-file", empty.name, *files, "--profile", "gpu", "config"]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


class Containers:
    def __init__(self, cleanup, folder, until):
        self._cleanup, self._folder, self._until = cleanup, folder, until
        self.ports = {name: free_port() for name in ("8000", "6379", "6380", "5432")}
        self.services = {}

    def local(self, name, text):
        text = re.sub(r"(?<=[@/])(api|redis|postgres)(?=:\d)|0\.0\.0\.0", "127.0.0.1", str(text))
        text = re.sub(rf"\b({'|'.join(self.ports)})\b", lambda port: str(self.ports[port[0]]), text)
        (self._folder / name).mkdir(exist_ok=True)
        return text.replace("/var/lib/ragtune", str(self._folder / name)).replace("/etc/ragtune/tls", str(self._folder))

    def popen(self, name, command, **options):
        environment = {key: self.local(name, value) for key, value in self.services[name]["environment"].items()}
        path = os.pathsep.join(map(str, (Path(sys.executable).parent, Path(program("initdb")).parent)))
        environment["PATH"] = f"{path}{os.pathsep}{os.environ['PATH']}"
        return subprocess.Popen([self.local(name, part) for part in command], env=environment, **options)

    def is_healthy(self, name):
        kind, *command = self.services[name]["healthcheck"]["test"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return self.popen(name, ["sh", "-c", *command] if kind == "CMD-SHELL" else command, **quiet).wait() == 0

    def up(self, name):
        assert not self.is_healthy(name)
        if name == "postgres":  # As the image's entry point does.
            settings = self.services[name]["environment"]
            server = Postgres(user=settings["POSTGRES_USER"], password=settings["POSTGRES_PASSWORD"])
            server.port = self.ports["5432"]
            self._cleanup.enter_context(server).execute(f"CREATE DATABASE {settings['POSTGRES_DB']}")
            assert self.is_healthy(name)
            return
        process = self._cleanup.enter_context(self.popen(name, self.services[name]["command"], cwd=self._folder))
        self._cleanup.callback(process.terminate)
        self._until(lambda: process.poll() is not None or self.is_healthy(name))
        assert process.poll() is None

    def token(self, role):
        command = ["ragtune", "token", "create", "--role", role, "--name", role]
        return self.popen("api", command, stdout=subprocess.PIPE, text=True).communicate()[0].strip()


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.full
def test_the_compose_stack_tunes_a_kernel(tls, tmp_path, certificates, until):
    variables = {**PASSWORDS, "TLS_FOLDER": str(tmp_path)}
    overrides = ["deploy/compose.tls.yml"] if tls else []
    with ExitStack() as cleanup:
        containers = Containers(cleanup, tmp_path, until)
        containers.services = yaml.safe_load(compose_config(variables, *overrides).stdout)["services"]
        for name in ("postgres", "redis", "api", "search"):
            containers.up(name)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{containers.ports['8000']}"
        variables["WORKER_TOKEN"] = containers.token("device")
        containers.services = yaml.safe_load(compose_config(variables, *overrides).stdout)["services"]
        containers.up("worker")
        with ragtune.Client(url, containers.token("user"), ca_file=certificates.ca) as client:
            assert client.submit(WORKLOAD, trials=2).wait(300).results[0].device == "compose-cpu"


@pytest.mark.parametrize("missing", PASSWORDS)
def test_there_is_no_default_password(missing):
    refused = compose_config({**PASSWORDS, missing: ""})
    assert (refused.returncode != 0, "set it in .env" in refused.stderr) == (True, True)


def test_every_service_is_checked_and_only_tls_ports_leave_the_host():
    config = compose_config({**PASSWORDS, "TLS_FOLDER": "/tls"}, "deploy/compose.tls.yml")
    services = yaml.safe_load(config.stdout)["services"]
    assert set(services) == {"postgres", "redis", "api", "search", "worker", "gpu-worker"}
    assert all(service["healthcheck"]["test"] for service in services.values())
    assert all((ROOT / one["build"]["dockerfile"]).is_file() for one in services.values() if "image" not in one)
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {int(port["published"]) for port in ports if "127.0.0.1" not in str(port)} == {8443, 6380}
    for name in ("worker", "gpu-worker"):
        assert not any(password in str(services[name]) for password in PASSWORDS.values())


@pytest.mark.parametrize("unit", ["api@", "search@", "worker"])
def test_a_units_command_is_one_that_ragtune_takes(unit):
    line = re.search(r"ExecStart=(.*)", (ROOT / f"deploy/systemd/ragtune-{unit}.service").read_text())[1]
    _, name, *arguments = shlex.split(line.replace("%i", "8000").replace("$WORKER_OPTIONS", "--cores 0"))
    assert main.get_command(None, name).make_context(name, arguments).args == []
