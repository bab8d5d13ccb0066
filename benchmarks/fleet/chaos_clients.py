"""The faults that are clients' doing: they stop reading, or send requests that race, to two API processes."""

from __future__ import annotations

import functools
import json
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ragtune
from benchmarks.fleet.chaos_jobs import check_bundle, require
from ragtune.records import Record

_STREAMS = 10
"""Of each kind: more than an API process has database connections."""
_BUFFERED_BYTES = 5 << 20
"""More than the kernel buffers for a connection."""
_COPIES = 4
_AGE_DAYS = 10


def at_once(requests: Sequence[Callable[[], Any]]) -> list[Any]:
    """A request that is refused with a 409 gives None. Any other refusal is raised."""
    ready = threading.Barrier(len(requests))

    def send(request: Callable[[], Any]) -> Any:
        ready.wait()
        try:
            return request()
        except ragtune.ServiceError as error:
            if error.status != 409:
                raise
            return None

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(send, requests))


@contextmanager
def not_reading(client: ragtune.Client, port: int, live: ragtune.Job, ended: ragtune.Job) -> Iterator[None]:
    """Event streams, a download and an export that are never read, and bodies that never end."""
    token = client.create_token(f"deaf {uuid.uuid4().hex[:8]}", "admin").token

    def head(method: str, path: str, more: str = "") -> str:
        return f"{method} /v1/{path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {token}\r\n{more}\r\n"

    # A small answer fits in the buffers, so it is asked for again and again on one connection.
    repeats = _BUFFERED_BYTES // len(client.history(job=ended)) + 1
    requests = [head("GET", path) for path in ("events?after=0", f"jobs/{live.id}/events")] * _STREAMS
    requests += [head("GET", f"history?job={ended.id}") * repeats, head("GET", f"jobs/{ended.id}/bundle") * 2 * repeats]
    unfinished = "Content-Type: application/json\r\nContent-Length: 99\r\n"
    requests += [head("POST", path, unfinished) + "{" for path in ("jobs", "history", "models")]
    with ExitStack() as cleanup:
        for request in requests:
            connection = cleanup.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.settimeout(60)
            connection.connect(("127.0.0.1", port))
            connection.sendall(request.encode())
            if request.startswith("GET"):
                require(b" 200 " in (status := connection.recv(20)), f"{request.split()[1]} gave {status!r}")
        yield


def pin_against_promote(clients: Sequence[ragtune.Client], job: ragtune.Job) -> Record:
    """Returns the trial that is pinned. The job's end, which promotes its winner, may be among the requests too."""
    pinned, *others = job.trials()[:4]
    requests = [functools.partial(clients[0].pin, job.workload_hash, trial=pinned.id)]
    requests += [functools.partial(one.promote, job.workload_hash, trial=each.id) for each in others for one in clients]
    require(at_once(requests)[0], f"the pin of trial {pinned.id} was refused")
    return pinned


def check_pin(client: ragtune.Client, job: ragtune.Job, workload_hash: str, trial: Record, folder: Path) -> None:
    """Nothing was served after the pin, and the bundle is that trial's."""
    latest = next(client.bests(workload_hash))
    require((latest.pinned, latest.schedule) == (True, trial.schedule), f"the pin of {trial.id} gave way to {latest}")
    check_bundle(client.download(workload_hash, folder / f"{workload_hash}.ragtune"), job.operator)


def prune_against_import(clients: Sequence[ragtune.Client], job: ragtune.Job, pinned: Record, folder: Path) -> None:
    """Old copies of a job, whose workload has that pin, are each imported twice while old jobs are being pruned."""
    export, stored = clients[0].history(job=job).decode(), len(list(clients[0].workloads()))
    copies = dict(_old_copy(export, job, batch_size=5 + stored + at) for at in range(_COPIES))
    imported = threading.Event()

    def import_all() -> list[Any]:
        try:
            return at_once([functools.partial(one.import_history, copy) for copy in copies.values() for one in clients])
        finally:
            imported.set()

    def prune(client: ragtune.Client) -> None:
        while not imported.is_set():
            client.prune(_AGE_DAYS / 2)

    answers = at_once([import_all, *(functools.partial(prune, client) for client in clients)])[0]
    require(sum(answer.jobs for answer in answers) == _COPIES, f"{_COPIES} jobs were imported as {answers}")
    clients[0].prune(_AGE_DAYS / 2)
    for workload_hash in copies:
        check_pin(clients[0], job, workload_hash, pinned, folder)
        (copy,) = clients[0].jobs(workload_hash=workload_hash)
        require(len(copy.trials()) < job.trials_done, f"job {copy.id} was not pruned")


def _old_copy(export: str, job: ragtune.Job, batch_size: int) -> tuple[str, bytes]:
    """The job under another id, as if it had ended long ago at another batch size; and the hash of that workload."""
    records = [json.loads(line) for line in export.splitlines()]
    of_type = {record.get("type"): record for record in records}
    shapes = of_type["workload"]["shapes"] | {"batch_size": batch_size}
    workload = ragtune.Workload.parse({"operator": of_type["workload"]["operator"], "shapes": shapes})
    of_type["workload"] |= workload.to_json()
    of_type["job"]["finished_at"] -= _AGE_DAYS * 86_400
    text = "".join(json.dumps(record) + "\n" for record in records)
    return workload.hash, text.replace(job.id, uuid.uuid4().hex).replace(job.workload_hash, workload.hash).encode()
