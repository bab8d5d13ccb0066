"""Clients that stall, wait or send far too much cost the others next to nothing."""

import json
import os
import socket
import time
import tracemalloc
from contextlib import ExitStack

import psutil
import pytest
from sqlalchemy import event, update
from stacks import one_stack

from db.models import Trial
from service.api import spooling

MANY = 200_000


def asking(rig, path, cleanup):
    """A connection that has sent its request, and reads only when told to."""
    connection = cleanup.enter_context(socket.socket())
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", rig.http.base_url.port))
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
    return connection


def read_until(connection, mark):
    seen = b""
    while mark not in seen:
        more = connection.recv(4096)
        assert more, seen
        seen += more
    return seen


def open_temporary_files():
    links = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
    return sum(link.endswith("(deleted)") for link in links)


@pytest.fixture
def large_history(rig):
    rig.tune(rig.board(), 8)
    with rig.service.write() as session:
        session.execute(update(Trial).values(detail="x" * 1_000_000))


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_exports_that_are_not_read_hold_no_connection_and_leave_nothing(rig, large_history, until, kind):
    before = open_temporary_files()
    with ExitStack() as cleanup:
        for connection in [asking(rig, f"/v1/history?format={kind}", cleanup) for _ in range(10)]:
            assert b" 200 " in connection.recv(20)
        until(lambda: rig.service.database.engine.pool.checkedout() == 0, 10)
        assert open_temporary_files() == before + 10
        assert len(list(rig.client.jobs())) == 1
        assert len(rig.http.get(f"/v1/history?format={kind}").content) > 8_000_000
    until(lambda: open_temporary_files() == before, 10)


@one_stack
def test_a_client_that_stays_and_reads_nothing_is_dropped(impatient, rig, large_history, until):
    before = open_temporary_files()
    with ExitStack() as cleanup:
        asking(rig, "/v1/history", cleanup).recv(20)
        until(lambda: open_temporary_files() == before, 10)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(spooling, "STALL_SECONDS", 0.3)


@one_stack
@pytest.mark.full
def test_the_connection_of_a_client_that_reads_nothing_is_closed(impatient, rig, large_history, until):
    def is_connected():
        return any(port in each.raddr for each in psutil.Process().net_connections())

    with ExitStack() as cleanup:
        connection = asking(rig, "/v1/history", cleanup)
        port = connection.getsockname()[1]
        until(is_connected, 10)
        until(lambda: not is_connected(), 10)


@one_stack
def test_a_client_that_leaves_in_the_middle_of_a_body_is_no_failure_of_the_service(rig, caplog):
    for path in ("history", "jobs", "models", "models/a/texts", "models/a/calibrations"):
        with socket.create_connection(("127.0.0.1", rig.http.base_url.port)) as connection:
            headers = "Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: 9\r\nExpect: 100-continue"
            connection.sendall(f"POST /v1/{path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
            read_until(connection, b"100 Continue")
    assert list(rig.client.models()) == []
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


def test_idle_event_streams_share_one_query_and_all_hear_the_end(rig, until):
    jobs, statements = [rig.submit(devices="absent", seed=seed) for seed in range(5)], []
    with ExitStack() as cleanup:
        streams = [asking(rig, f"/v1/jobs/{jobs[at % 5].id[: 8 + at]}/events", cleanup) for at in range(60)]
        for stream in streams:
            read_until(stream, b'"queued"')
        for engine in {rig.service.database.engine, rig.service.database._glancer}:
            event.listen(engine, "before_cursor_execute", lambda _, __, text, *rest: statements.append(text))
        started = time.monotonic()
        time.sleep(1)
        about_events = [text for text in statements if "event" in text and "jobs.id" in text]
        assert 1 <= len(about_events) <= 2 + (time.monotonic() - started) / 0.2
        for job in jobs:
            job.cancel()
        for stream in streams:
            assert read_until(stream, b"\r\n0\r\n\r\n").count(b'"cancelled"') == 1


def swollen(body, path=()):
    """Copies of a body, in each of which one list or object has far too many faulty items."""
    if isinstance(body, list):
        yield path, [None] * MANY
        yield from ((where, [large]) for where, large in (swollen(body[0], (*path, 0)) if body else ()))
    elif isinstance(body, dict):
        yield path, body | {f"-{at}": None for at in range(MANY // 4)}
        for name, value in body.items():
            yield from ((where, body | {name: large}) for where, large in swollen(value, (*path, name)))


@one_stack
@pytest.mark.full
def test_every_list_is_counted_before_it_is_checked(rig):
    board, job = rig.board(), rig.submit()
    dims, inputs = {"i": "offsets", "n": {"typical": 9}}, {"x": ["n"], "at": {"dims": ["i"], "index_into": "n"}}
    operator = {"kind": "expression", "dims": dims, "inputs": inputs, "compute": ["out[i] = x[at[i]]"]}
    shapes = [
        {"lengths": [{"offsets": 1}], "batch_size": [1]},
        {"histogram": {"1": 1}, "batch_size": {"1": 1}},
        {"batches": [[1]]},
        {"distribution": {"name": "uniform", "max": 9}},
    ]
    whole = {"workload": {"operator": operator, "shapes": shapes[0]}, "budget": {}, "devices": [], "fix": {}}
    measurement = {"seconds": 1.0, "by_batch_size": {}, "phases": {}}
    report = {
        "trial_id": 1,
        "measurement": measurement,
        "phases": {},
        "failure": {"status": "crash", "detail": "", "phases": {}},
    }
    report["findings"] = {"reference": "", "least_cosine": 1.0, "by_call": []}
    bodies = [
        ("/v1/jobs", whole | {"schedule": {}, "labels": {}}),
        ("/v1/jobs", rig.workload()),
        *(("/v1/workloads", {"operator": rig.workload()["operator"], "shapes": one}) for one in shapes[1:]),
        (f"/v1/workloads/{job.workload_hash}/pin", {}),
        ("/v1/history/prune", {"older_than_days": 1, "expected": {"trials": 0, "models": []}}),
        ("/v1/tokens", {"name": "a", "role": "user"}),
        ("/v1/boards", board.facts | {"builds_for": [], "target": board.facts["target"] | {"extensions": []}}),
        (f"{board.path}/rounds/1/attempts/1/reports", [report]),
    ]
    for path, body in bodies:
        for where, large in swollen(body):
            content = json.dumps(large)
            tracemalloc.start()
            answer = rig.http.post(path, content=content, headers={"Content-Type": "application/json"})
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert answer.status_code == 422 and len(answer.text) < 2000, (path, where, answer.text[:200])
            assert peak < 20 * len(content), (path, where, answer.text[:200])
