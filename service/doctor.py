"""What `ragtune doctor` checks. Each check uses the real part, and a fault in one does not hide the others."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from sqlalchemy import func, inspect, select, text

from db import migrations
from db.clock import now
from db.models import Task
from measure import throttling
from ragtune import Client, Workload
from ragtune.errors import RagtuneError, ServiceError
from ragtune.network import is_loopback
from ragtune.runtime.target import allowed_cpus, host_clusters, host_target, usable_cpus
from ragtune.version import VERSION
from service.context import Service
from service.settings import Settings
from tuner.backends import get_backend
from wire import broker

_LEAST_FREE_BYTES = 1 << 30
_STEP_SECONDS = 60.0


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str


class _Concern(Exception):
    """It works, but should be looked at."""


def examine(server: str | None, token: str | None, builds: bool = True) -> list[Finding]:
    machine = [_run("cpu", _cpu), *([_run("compiler", _compiler)] if builds else [])]
    return [*machine, *(_of_server(server, token) if server else _of_settings())]


def _run(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except _Concern as concern:
        return Finding(name, "warning", str(concern))
    except Exception as error:
        return Finding(name, "failed", str(getattr(error, "orig", error)) or repr(error))


def _cpu() -> str:
    found = f"class {host_target().device_class}, {usable_cpus()} CPUs"
    if len(clusters := host_clusters()) > 1:
        found += f" ({', '.join(f'{len(each.cpus)} × {each.name}' for each in clusters)})"
    if slowed := throttling.reasons(allowed_cpus()):
        raise _Concern(f"{found}; it is throttled: {', and '.join(slowed)}")
    governor = Path("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")
    if governor.exists() and (name := governor.read_text().strip()) != "performance":
        raise _Concern(f"{found}; its governor is {name}, and timings are steadier under performance")
    return found


def _compiler() -> str:
    fields = {"operator": {"kind": "linear", "in_features": 8, "out_features": 8}, "shapes": {"lengths": [1]}}
    operator, target, backend = Workload.parse(fields).operator, host_target(), get_backend("cpu")
    backend.build(operator, backend.space(operator, target, 1).default, target, 1)
    return "a kernel was built and linked"


def _of_settings() -> Iterator[Finding]:
    try:
        service = Service(Settings.from_environment())
    except RagtuneError as error:
        yield Finding("settings", "failed", str(error))
        return
    with closing(service):
        yield _run("home", lambda: _home(service.settings))
        yield _run("database", lambda: _database(service))
        yield _run("broker", lambda: _broker(service))


def _home(settings: Settings) -> str:
    with tempfile.TemporaryFile(dir=settings.folder()):
        free = shutil.disk_usage(settings.home).free
    found = f"{settings.home}, with {free / 2**30:.1f} GiB free"
    if free < _LEAST_FREE_BYTES:
        raise _Concern(found)
    return found


def _database(service: Service) -> str:
    kind, latest = service.database.engine.dialect.name, migrations.revisions()[-1]
    with service.read() as session:
        if not inspect(session.connection()).has_table("alembic_version"):
            return f"{kind}, empty: the first start makes its tables"
        revision = session.scalar(text("SELECT version_num FROM alembic_version"))
        if revision not in migrations.revisions():
            raise RagtuneError(f"it is at revision {revision}, from a later release: upgrade ragtune")
        if revision != latest:
            raise _Concern(f"it is at revision {revision}, and the next start brings it to {latest}")
        due = session.scalar(select(func.min(Task.step_due_at)))
        if due and now(session) - due > _STEP_SECONDS:
            raise _Concern("a job has waited over a minute for a search step: is the service running?")
    return f"{kind}, at revision {revision}"


def _broker(service: Service) -> str:
    if not broker.is_redis(service.broker_url):
        return "a folder, which serves boards on this machine only"
    client, address = service.redis, urlsplit(service.broker_url)
    version = str(client.info("server")["redis_version"])
    if int(version.partition(".")[0]) < 7:
        raise RagtuneError(f"Redis {version} cannot hold a login to one queue: use 7 or later")
    probe = f"ragtune-doctor-{os.getpid()}"
    client.execute_command("ACL SETUSER", probe, "off")
    client.acl_deluser(probe)
    if not address.password:
        raise _Concern("Redis has no password, so whoever reaches it can read and write every queue")
    public = urlsplit(service.settings.board_broker_url or service.broker_url)
    if public.scheme == "redis" and not is_loopback(public.hostname or ""):
        raise _Concern(f"Redis {version} answers, but boards reach it without TLS")
    return f"Redis {version}, and logins for boards can be made"


def _of_server(server: str, token: str | None) -> Iterator[Finding]:
    yield (reached := _run("service", lambda: _service(server)))
    if reached.status != "failed":
        yield (accepted := _run("token", lambda: _token(server, token)))
        if accepted.status != "failed" and accepted.detail != _DEVICE_TOKEN:
            yield _run("boards", lambda: _boards(server, token))


def _service(server: str) -> str:
    with Client(server, timeout=10) as client:
        version = client.health().version
    if version != VERSION:
        raise _Concern(f"it runs {version} and this machine {VERSION}: to attach here, install ragtune=={version}")
    address = urlsplit(server)
    if address.scheme == "http" and not is_loopback(address.hostname or ""):
        raise _Concern("it answers, but without TLS, so tokens cross the network as they are")
    return f"{server} runs ragtune {version}"


_DEVICE_TOKEN = "a device's, which can attach a board"


def _token(server: str, token: str | None) -> str:
    with Client(server, token, timeout=10) as client:
        try:
            caller = client.whoami()
        except ServiceError as error:
            if error.status == 403 and token:
                return _DEVICE_TOKEN
            raise
    return (
        "the service is open to this machine" if caller["open"] else f"{caller['name']}, with the role {caller['role']}"
    )


def _boards(server: str, token: str | None) -> str:
    with Client(server, token, timeout=10) as client:
        states = Counter(board.state for board in client.devices())
    found = ", ".join(f"{count} {state}" for state, count in sorted(states.items())) or "none has attached"
    if not states["online"] or states["quarantined"]:
        raise _Concern(f"{found}: see `ragtune devices`, and attach one with `ragtune worker`")
    return found
