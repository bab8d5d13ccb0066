"""The Python client, against a real service."""

import gzip
import json
import re

import numpy as np
import pytest
from manual import ROOT
from stacks import one_stack

import ragtune

pytestmark = one_stack


def look_around(client, job, folder):
    assert client.health() == {"status": "ok", "version": ragtune.__version__}
    assert client.whoami().role == "admin" and 'ragtune_jobs{state="succeeded"} 1.0' in client.metrics()
    assert client.job(job.id) == job and list(client.jobs()) == [job] and job.cancel().state == "succeeded"
    assert len(job.trials()) == 6 and client.cost_models()[0].backend == "cpu"
    assert job.results[0].schedule in [trial.schedule for trial in job.finalists()]
    assert list(job.events())[-1].data.state == "succeeded" and next(client.events(0)).data.job_id == job.id
    [listed] = client.workloads()
    stored = client.workload(listed.hash)
    assert client.store_workload({"operator": stored.operator, "shapes": stored.shapes}) == stored
    assert client.download(listed.hash, folder / "a").read_bytes() == job.download(folder / "b").read_bytes()


def change_the_best(client, job):
    workload, slowest = job.workload_hash, max(job.trials(), key=lambda trial: trial.seconds)
    won = client.best(workload)
    promoted = client.promote(workload, trial=np.int64(slowest.id), note="a try", expected_change=won.change_id)
    assert client.best(workload).schedule == promoted.schedule == slowest.schedule
    with pytest.raises(ragtune.ServiceError) as refusal:
        client.rollback(workload, expected_change=won.change_id)
    assert refusal.value.status == 409
    assert client.rollback(workload, pin=True).schedule == won.schedule and client.best(workload).pinned
    assert not client.unpin(workload, device="one", threads=1).pinned
    assert client.pin(workload, job=job).pinned
    record = list(client.bests(workload))
    assert [change.reason for change in record] == ["pin", "unpin", "rollback", "promote", "final"]
    assert record[3].note == "a try"


def move_history(client, job, folder):
    saved = client.export_history(packed := folder / "history.jsonl.gz", workload_hashes=job.workload_hash)
    assert gzip.decompress(packed.read_bytes()) == client.history() and saved.bytes == packed.stat().st_size
    assert client.export_history(folder / "trials.csv", job=job.id).format == "csv"
    assert (folder / "trials.csv").read_text().count(job.id) == 6
    assert client.import_history(packed).jobs == client.import_history(packed.read_bytes()).jobs == 0
    preview = client.prune(0, dry_run=True, details=True)
    with pytest.raises(ragtune.ServiceError, match="nothing was deleted"):
        client.prune(0, expected={"trials": preview.trials - 1, "models": []})
    assert client.prune(0).trials == preview.trials > 0 and preview.deleted_models == []


def run_the_fleet(client):
    assert [board.name for board in client.devices()] == ["one"] and next(client.control_timings("one")).seconds > 0
    assert client.drain("one").state == "drained"
    with pytest.raises(ragtune.ServiceError, match="not quarantined"):
        client.resume("one", "quarantined")
    assert client.resume("one", "drained").state == "online" and client.revoke_device("one").state == "revoked"
    token = client.create_token("ada", "user")
    assert client.revoke_token(token.id).revoked_at and [one.name for one in client.tokens()] == ["ada"]


def ask_for_models(client, job):
    """An import takes seconds, so tests/service/models has the calls that succeed."""
    assert list(client.models()) == []
    with pytest.raises(ragtune.RequestError, match="only a model's job has kernels"):
        job.kernels()
    with pytest.raises(ragtune.RequestError, match="the body is empty"):
        client.upload_model(b"")
    for call in (client.model, lambda d: client.calibrate(d, b"a text"), lambda d: client.upload_texts(d, ["a text"])):
        with pytest.raises(ragtune.RequestError, match="no model"):
            call("0" * 64)


def test_every_public_route_has_a_method(rig, tmp_path):
    """The service itself counts the routes that were reached, and only the client has called them."""
    job_id = rig.tune(rig.board(), 6).id
    with ragtune.Client(rig.stack.url, rig.stack.token) as client:
        job = client.job(job_id)
        look_around(client, job, tmp_path)
        change_the_best(client, job)
        move_history(client, job, tmp_path)
        ask_for_models(client, job)
        run_the_fleet(client)
        counted = re.findall(r'seconds_count\{method="(\w+)",route="(.*?)"', client.metrics())
    reached = {(method.lower(), route.replace(":path", "")) for method, route in counted}
    paths = rig.http.get("/openapi.json").json()["paths"]
    public = {(method, path) for path, methods in paths.items() for method in methods}
    assert len(public) > 30 and public - reached == set()


def test_a_client_without_labels_sends_only_what_release_0_1_0_takes(rig):
    surface = json.loads((ROOT / "tests/compatibility/releases/0.1.0/surface.json").read_text())
    sent = []
    rig.client._connection._http.event_hooks["request"].append(sent.append)
    rig.submit(labels={})
    list(rig.client.jobs(labels={}))
    rig.client.prune(30)
    assert len(sent) == 3
    for request in sent:
        names = [f"body > {name}" for name in json.loads(request.content or "{}")]
        names += [f"query {name}" for name in request.url.params]
        assert [name for name in names if f"{request.method} {request.url.path} > {name}" not in surface] == []


def test_a_service_that_ignores_the_filter_is_not_taken_to_have_matched(rig, monkeypatch):
    page = json.loads((ROOT / "tests/compatibility/releases/0.1.0/answers.json").read_text())
    job = next(answer for answer in page.values() if isinstance(answer, dict) and "trials_done" in answer)
    monkeypatch.setattr(rig.client._connection, "json", lambda *_, **__: {"items": [job], "next": None})
    assert list(rig.client.jobs()) == [job]
    with pytest.raises(ragtune.ServiceError, match="has no labels"):
        list(rig.client.jobs(labels={"team": "search"}))
