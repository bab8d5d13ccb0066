import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sqlalchemy import event
from stacks import one_stack

from service.api import guard, models


def test_an_idempotency_key_gives_one_job(rig):
    def post(**more):
        return rig.http.post("/v1/jobs", json={"workload": rig.workload(), **more}, headers={"Idempotency-Key": "k"})

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: post(), range(4)))
    [job] = rig.client.jobs()
    assert {(one.status_code, one.headers["Location"]) for one in answers} == {(202, f"/v1/jobs/{job.id}")}
    assert job.budget == {"trials": 64, "seconds": None}
    assert "used for another request" in post(seed=1).json()["detail"]


def test_lists_come_in_pages(rig):
    ids = [rig.submit().id for _ in range(4)]
    first = rig.http.get("/v1/jobs?limit=2").json()
    rig.submit()
    second = rig.http.get("/v1/jobs", params={"limit": 2, "cursor": first["next"]}).json()
    assert ([job["id"] for job in first["items"] + second["items"]], second["next"]) == (ids[::-1], None)


@one_stack
def test_a_longer_page_of_jobs_takes_no_more_queries(rig):
    board, statements = rig.board(), []
    for length in (3, 4, 5):
        rig.tune(board, 0, lengths=[length])
    event.listen(rig.service.database.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))

    def queries(path, limit):
        statements.clear()
        assert len(rig.http.get(path, params={"limit": limit}).json()["items"]) == limit
        return len(statements)

    for path in ("/v1/jobs", "/v1/dashboard/jobs"):
        assert queries(path, 3) == queries(path, 1) > 0


def test_events_stream_until_the_end_and_resume(rig):
    board, job = rig.board(), rig.submit(5)
    with ThreadPoolExecutor(1) as pool:
        live = pool.submit(lambda: list(job.events()))
        rig.work(board)
    events = live.result()
    assert [one.id for one in events] == list(range(1, len(events) + 1))
    assert [one.data.state for one in events if one.event == "state"] == ["queued", "running", "succeeded"]
    assert [one.data for one in events if one.event == "trial"] == job.trials()
    assert list(job.events(after=4)) == events[4:]


@pytest.mark.parametrize(
    ("body", "status", "detail"),
    [
        ('{"workload": WORKLOAD, "colour": 1}', 422, "unknown field colour"),
        ('{"workload": WORKLOAD, "budget": {"trials": -1}}', 422, "budget.trials: must be greater than or equal to 0"),
        ('{"workload": WORKLOAD, "budget": {"seconds": NaN}}', 422, "budget.seconds"),
        ('{"workload": WORKLOAD, "strategy": "magic"}', 422, "'model' or 'random'"),
        ('{"workload": WORKLOAD, "seed": 1e30}', 422, "seed"),
        ('{"workload": WORKLOAD, "devices": ["\\ud800"]}', 422, "devices"),
        ('{"workload": WORKLOAD, "fix": {"a": "\\ud800"}}', 422, "fix"),
        ('{"workload": {"operator": {"kind": "conv"}}}', 422, "workload: operator: kind 'conv' is not supported"),
        ("{}", 422, "workload is required"),
        ("[]", 422, "must be a JSON object"),
        ('{"workload": ', 400, "not valid JSON"),
        pytest.param("[" * 100_000, 400, "parsing the body", id="deep"),
    ],
)
def test_a_bad_request_gets_a_problem_document(rig, body, status, detail):
    body = body.replace("WORKLOAD", str(rig.workload()).replace("'", '"'))
    answer = rig.http.post("/v1/jobs", content=body, headers={"Content-Type": "application/json"})
    assert (answer.status_code, answer.headers["Content-Type"]) == (status, "application/problem+json")
    assert detail in answer.json()["detail"]


def test_bad_addresses_get_problem_documents(rig):
    expected = {"/v1/jobs/none": 404, "/v1/jobs/none/events": 404, "/v2": 404, "/v1/jobs?cursor=x": 422}
    assert {path: rig.http.get(path).json()["status"] for path in expected} == expected


def test_foreign_pages_are_refused_and_our_own_are_not(rig):
    def status(**headers):
        return rig.http.post("/v1/jobs", json={"workload": rig.workload()}, headers=headers).status_code

    assert status(Origin="https://example.com") == status(Origin="null") == status(Origin="http://127.0.0.1:1") == 403
    assert status(Host="example.com") == status(Host="127.0.0.1.example.com") == 403
    assert status(**{"Sec-Fetch-Site": "cross-site"}) == 403
    assert status(**{"Content-Type": "text/plain"}) == 415
    assert not list(rig.client.jobs())
    assert status(Origin=rig.client.url) == status(Host="localhost:8000") == 202


def test_a_body_past_the_limit_is_refused_with_or_without_a_length(rig, monkeypatch):
    monkeypatch.setattr(guard, "MAX_BODY_BYTES", 100)
    for content in (b" " * 101, iter([b" " * 60] * 2)):
        assert (
            rig.http.post("/v1/jobs", content=content, headers={"Content-Type": "application/json"}).status_code == 413
        )


def test_the_api_describes_its_public_routes(rig):
    paths = rig.http.get("/openapi.json").json()["paths"]
    assert {"/v1/jobs/{id}/events", "/v1/workloads/{hash}/best", "/v1/devices", "/healthz"} <= paths.keys()
    assert not [path for path in paths if "boards" in path]
    assert rig.http.get("/healthz").json()["status"] == "ok"


def test_the_api_process_loads_neither_the_compiler_nor_the_cost_model():
    program = """
import pkgutil, sys, service.app
from ragtune.runtime.target import host_target
from service.jobs.spaces import whole_space
from service.policies import JOB_POLICIES, TASK_POLICIES
from tuner.backends import BACKENDS
for name in (*JOB_POLICIES.values(), *TASK_POLICIES.values(), *BACKENDS.values()):
    pkgutil.resolve_name(name)()
whole_space({"kind": "attention", "heads": 2, "head_dim": 8}, host_target(), 1)
print(sorted({"tvm", "xgboost"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@one_stack
def test_a_full_disk_is_named_and_reading_goes_on(rig, monkeypatch):
    job, engine = rig.submit(), rig.service.database.engine
    event.listen(engine, "checkout", lambda connection, *_: connection.execute("PRAGMA max_page_count=1"))
    answer = rig.http.post("/v1/workloads", json=rig.workload(range(1, 3000)))
    assert (answer.status_code, answer.json()["detail"]) == (503, "the database's disk is full: free some space")
    assert job.refresh().state == "queued"

    receive = models._receive
    monkeypatch.setattr(models, "_receive", lambda request, _: receive(request, Path("/dev/full")))
    answer = rig.http.post("/v1/models", content=b"model", headers={"Content-Type": "application/octet-stream"})
    assert (answer.status_code, "disk is full" in answer.json()["detail"]) == (507, True)
