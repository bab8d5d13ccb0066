"""Private Redis and PostgreSQL servers, on loopback, with their data in temporary folders."""

from __future__ import annotations

import contextlib
import os
import pwd
import random
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import psycopg
import redis

Found = TypeVar("Found")

_GIVEN_PORTS: set[int] = set()


def free_port() -> int:
    """Below the range that outgoing connections use, so that none takes it while its server restarts."""
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        if port not in _GIVEN_PORTS:
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                _GIVEN_PORTS.add(port)
                return port


def wait_for(condition: Callable[[], Found], what: str, seconds: float = 180) -> Found:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.1)
    return found


def program(name: str) -> str:
    """Debian keeps PostgreSQL's programs off the path."""
    found = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None)
    if found is None:
        raise FileNotFoundError(f"{name} is not installed: `make test-programs` installs it")
    return str(found)


class _Server:
    def __init__(self) -> None:
        self.port, self.password = free_port(), secrets.token_hex(16)
        self.folder = Path(tempfile.mkdtemp(prefix="ragtune-server-"))
        self.process: subprocess.Popen[bytes] | None = None
        self._user: dict[str, Any] = {}

    def _command(self) -> list[str]:
        raise NotImplementedError

    def _answers(self) -> bool:
        raise NotImplementedError

    def start(self) -> None:
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(self._command(), cwd=self.folder, stdout=log, stderr=log, **self._user)
        self.process = process
        wait_for(lambda: process.poll() is not None or self._answers(), type(self).__name__)
        if process.poll() is not None:
            raise RuntimeError(f"{type(self).__name__} did not start:\n{(self.folder / 'log').read_text()[-2000:]}")

    def crash(self, number: int = signal.SIGKILL) -> None:
        if self.process:
            self.process.send_signal(number)
            self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.crash()
        shutil.rmtree(self.folder, ignore_errors=True)


class Redis(_Server):
    def __init__(self, tls: tuple[Path, Path] | None = None) -> None:
        """`tls` is a file with a certificate and its key, and the CA's certificate."""
        super().__init__()
        self._tls = tls
        self.url = f"{'rediss' if tls else 'redis'}://:{self.password}@127.0.0.1:{self.port}/0"

    def client(self) -> redis.Redis:
        options = {"ssl_ca_certs": str(self._tls[1])} if self._tls else {}
        return redis.Redis.from_url(self.url, decode_responses=True, **options)

    def _command(self) -> list[str]:
        command = [program("redis-server"), "--bind", "127.0.0.1", "--save", "", "--requirepass", self.password]
        if not self._tls:
            return [*command, "--port", str(self.port)]
        files = ["--tls-cert-file", str(self._tls[0]), "--tls-key-file", str(self._tls[0])]
        return [*command, "--port", "0", "--tls-port", str(self.port), "--tls-auth-clients", "no", *files]

    def _answers(self) -> bool:
        with contextlib.suppress(redis.RedisError), self.client() as client:
            return bool(client.ping())
        return False


class Postgres(_Server):
    def __init__(self, options: Sequence[str] = (), user: str = "ragtune", password: str | None = None) -> None:
        super().__init__()
        self._options, self.user, self.password = options, user, password or self.password
        (self.folder / "password").write_text(self.password)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        command = [program("initdb"), "-D", "data", "-U", user, "--pwfile=password", "--auth=scram-sha-256"]
        command += ["--encoding=UTF8", "--locale=C", "--no-sync"]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self._user)

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://{self.user}:{self.password}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement: str, database: str = "postgres") -> list[Any]:
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement.encode())
            return cursor.fetchall() if cursor.description else []

    def crash(self, number: int = signal.SIGQUIT) -> None:
        """An immediate shutdown, without a checkpoint: the next start recovers from the write-ahead log."""
        super().crash(number)

    def _command(self) -> list[str]:
        options = [part for option in self._options for part in ("-c", option)]
        return [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", *options]

    def _answers(self) -> bool:
        with contextlib.suppress(psycopg.OperationalError):
            return bool(self.execute("SELECT 1"))
        return False
