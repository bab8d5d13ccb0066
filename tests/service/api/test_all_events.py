"""GET /v1/events"""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import httpx
import pytest
from sqlalchemy import event
from stacks import fleet_only, one_stack

import ragtune
from db import jobs
from ragtune import network
from service.api import event_polling
from service.app import create_app
from service.context import Service
from service.embedded.server import serving
from service.jobs import ending


def take(events, count):
    return list(itertools.islice(events, count))


def changes(events):
    return [(one.data.job_id, one.data.state) for one in events]


@contextmanager
def lines_of(http, path="/v1/events", **options):
    with http.stream("GET", path, **options) as response:
        assert response.status_code == 200 and response.headers["Content-Type"].startswith("text/event-stream")
        yield (line for line in response.iter_lines() if line and not line.startswith(":"))


@contextmanager
def another_api(rig, port=0):
    """It shares nothing with the first but the database."""
    with (
        closing(Service(rig.service.settings)) as service,
        network.listen("127.0.0.1", port) as listener,
        serving(create_app(service, reap=False), listener),
    ):
        yield network.url_of(listener)


def test_a_stream_starts_now_or_after_an_id_and_keeps_to_its_labels(rig, monkeypatch):
    monkeypatch.setattr(event_polling, "_AT_ONCE", 2)
    earlier = rig.submit(labels={"team": "search"}).cancel()
    everything, ours = rig.client.events(), rig.client.events(labels={"team": "search", "run": "a=b"})
    with lines_of(rig.http, params={"label": "run=a=b"}) as live:
        assert next(live) == "id: 2"
        other = rig.submit(labels={"team": "search"}).cancel()
        job = rig.tune(rig.board(), 2, labels={"team": "search", "run": "a=b"})
        assert take(live, 9)[::3] == ["id: 5", "id: 6", "id: 7"]
    seen = take(everything, 5)
    assert changes(seen) == [
        *((other.id, state) for state in ("queued", "cancelled")),
        *((job.id, state) for state in ("queued", "running", "succeeded")),
    ]
    assert take(ours, 3) == seen[2:] and {one.event for one in seen} == {"state"}
    last = seen[-1].data
    assert (last.workload_hash, last.labels, last.trials_done, last.error) == (job.workload_hash, job.labels, 2, None)
    assert (seen[2].data.trials_done, last.created_at) == (0, job.finished_at)

    rig.client.prune(0)
    replayed = take(rig.client.events(0), 7)
    assert changes(replayed[:2]) == [(earlier.id, "queued"), (earlier.id, "cancelled")] and replayed[2:] == seen
    with lines_of(rig.http, "/v1/events?after=3") as lines:
        assert next(lines) == "id: 4"
    with lines_of(rig.http, "/v1/events?after=3", headers={"Last-Event-ID": "6"}) as lines:
        assert take(lines, 3) == ["id: 7", "event: state", f"data: {json.dumps(last)}"]
    assert "the latest is 7" in rig.http.get("/v1/events?after=8").json()["detail"]
    assert rig.http.get("/v1/events", headers={"Last-Event-ID": "x"}).status_code == 422


@fleet_only
def test_a_change_that_began_first_and_commits_last_is_not_skipped(rig):
    slow, undone, quick = rig.submit(), rig.submit(), rig.submit()
    events = rig.client.events()
    with pytest.raises(ZeroDivisionError), rig.service.write() as session:
        ending.cancel(session, jobs.lock(session, undone.id))
        session.flush()
        raise ZeroDivisionError
    with rig.service.write() as session:
        ending.cancel(session, jobs.lock(session, slow.id))
        session.flush()
        quick.cancel()
        first = next(events)
    assert changes([first, next(events)]) == [(quick.id, "cancelled"), (slow.id, "cancelled")]
    assert changes(take(rig.client.events(first.id), 1)) == [(slow.id, "cancelled")]


@fleet_only
def test_no_change_overtakes_one_that_has_its_id_and_is_slow_to_commit(rig):
    slow, quick = rig.submit(), rig.submit()
    events, overtaking = rig.client.events(), threading.Thread(target=quick.cancel)

    def stall(_):
        overtaking.start()
        overtaking.join(0.5)

    with rig.service.write() as session:
        ending.cancel(session, jobs.lock(session, slow.id))
        event.listen(session.connection(), "commit", stall)
    overtaking.join()
    assert quick.state == "cancelled"
    assert changes(take(events, 2)) == [(slow.id, "cancelled"), (quick.id, "cancelled")]


def test_a_reader_that_hops_between_apis_while_many_write_has_each_change_once(rig):
    with another_api(rig) as url, ragtune.Client(url) as second, ThreadPoolExecutor(6) as pool:
        clients = [rig.client, second]
        made = [pool.submit(lambda one: one.submit(rig.workload()).cancel(), clients[at % 2]) for at in range(18)]
        seen = []
        for client in clients * 3:
            with closing(client.events(seen[-1].id if seen else 0)) as events:
                seen += take(events, 6)
    assert [one.id for one in seen] == list(range(1, 37))
    for job in (future.result() for future in made):
        assert [state for job_id, state in changes(seen) if job_id == job.id] == ["queued", "cancelled"]


@one_stack
def test_a_stream_ends_cleanly_with_its_server_and_the_client_resumes_at_the_next(rig, caplog):
    with ExitStack() as cleanup:
        with another_api(rig) as url:
            events = cleanup.enter_context(ragtune.Client(url)).events()
            lines = cleanup.enter_context(lines_of(cleanup.enter_context(httpx.Client(base_url=url, trust_env=False))))
            job = rig.submit()
            assert changes(take(events, 1)) == [(job.id, "queued")]
            assert take(lines, 4)[:2] == ["id: 0", "id: 1"]
        assert list(lines) == [] and not [record for record in caplog.records if record.levelname == "ERROR"]
        job.cancel()
        with another_api(rig, httpx.URL(url).port), closing(events):
            assert changes(take(events, 1)) == [(job.id, "cancelled")]


@one_stack
def test_a_stream_tells_nothing_more_to_a_caller_who_has_lost_access(rig):
    with lines_of(rig.http) as while_open:
        secret = rig.token("reader")
        with lines_of(rig.http_with(secret)) as lines, ragtune.Client(rig.stack.url, secret) as reader:
            events, job = reader.events(), rig.submit()
            assert job.id in take(lines, 4)[-1] and next(events).data.job_id == job.id
            rig.client.revoke_token(rig.client.tokens()[0].id)
            job.cancel()
            assert list(lines) == []
            with pytest.raises(ragtune.ServiceError, match="revoked"):
                next(events)
        assert list(while_open) == ["id: 0"]


def test_waiting_streams_share_their_queries_and_hold_no_connection(rig, until):
    database, statements = rig.service.database, []
    with ExitStack() as cleanup:
        streams = [cleanup.enter_context(lines_of(rig.http, params={"label": f"run={at}"})) for at in range(30)]
        assert {next(lines) for lines in streams} == {"id: 0"}
        engines = {database.engine, database._glancer}
        for engine in engines:
            event.listen(engine, "before_cursor_execute", lambda _, __, text, *rest: statements.append(text))
        started = time.monotonic()
        time.sleep(0.5)
        job = rig.submit(labels={"run": "7"})
        assert job.id in take(streams[7], 3)[-1]
        looks = [text for text in statements if text.startswith("SELECT") and "FROM events" in text]
        assert 3 <= len(looks) <= 5 + (time.monotonic() - started) / 0.2
        until(lambda: not any(engine.pool.checkedout() for engine in engines), 10)
