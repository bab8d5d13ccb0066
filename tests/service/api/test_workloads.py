"""The list of workloads, and a workload's file as a job's body."""

import json

import jsonschema_rs
from manual import ROOT
from sqlalchemy import update
from stacks import one_stack

import ragtune
from db.models import Workload

JSON = {"Content-Type": "application/json"}


def test_the_list_has_what_is_served_and_no_shapes(rig):
    job = rig.tune(rig.board(), 2, labels={"team": "search", "run": "1"})
    rig.submit(labels={"team": "ads", "run": "2"})
    norm = {"kind": "layer_norm", "features": 8}
    large = rig.client.store_workload({"operator": norm, "shapes": {"batches": [[at, 1] for at in range(1, 5000)]}})
    assert len(rig.http.get("/v1/workloads").content) < 3000 < len(json.dumps(rig.client.workload(large.hash).shapes))
    untuned, tuned = rig.client.workloads()
    assert (untuned.hash, untuned.operator_hash, untuned.jobs, untuned.bests) == (
        large.hash,
        large.operator_hash,
        0,
        [],
    )
    assert (tuned.hash, tuned.operator, tuned.jobs) == (job.workload_hash, job.operator, 2)
    assert [(best.job_id, best.schedule) for best in tuned.bests] == [(job.id, job.results[0].schedule)]
    assert list(rig.client.workloads("layer_norm")) == [untuned]
    assert list(rig.client.workloads(labels={"team": "search", "run": "1"})) == [tuned]
    assert list(rig.client.workloads(labels={"team": "search", "run": "2"})) == []


def test_pages_skip_and_repeat_nothing_while_workloads_arrive(rig):
    hashes = [rig.client.store_workload(rig.workload([length])).hash for length in range(1, 8)]
    with rig.service.write() as session:
        session.execute(update(Workload).where(Workload.hash.in_(hashes[:5])).values(created_at=1234567890.1234567))
    seen, cursor = [], ""
    while cursor is not None:
        page = rig.http.get("/v1/workloads", params={"limit": 2, "cursor": cursor}).json()
        seen, cursor = seen + [row["hash"] for row in page["items"]], page["next"]
        rig.client.store_workload(rig.workload([100 + len(seen)]))
    assert sorted(seen) == sorted(hashes) and set(seen[:2]) == set(hashes[5:])
    assert [rig.http.get(f"/v1/workloads?cursor={bad}").status_code for bad in ("7", "0" * 64)] == [422, 404]


@one_stack
def test_every_example_is_a_jobs_body_as_it_is_and_the_description_agrees(rig):
    components = rig.http.get("/openapi.json").json()["components"]
    described = jsonschema_rs.Draft202012Validator(
        {"$ref": "#/components/schemas/JobRequest", "components": components}
    )
    for path in sorted((ROOT / "examples").glob("*.json")):
        answer, example = (
            rig.http.post("/v1/jobs", content=path.read_bytes(), headers=JSON),
            json.loads(path.read_text()),
        )
        assert answer.status_code == 202, (path.name, answer.text)
        assert answer.json()["workload_hash"] == ragtune.Workload.parse(example).hash
        described.validate(example)
    for body in components["schemas"]["JobRequest"]["examples"]:
        assert rig.http.post("/v1/jobs", json=body).status_code == 202 and described.is_valid(body)

    whole = rig.workload()
    operator, shapes = whole["operator"], whole["shapes"]
    faults = [
        ({}, "workload is required"),
        ({"operator": operator}, "shapes is required"),
        ({"shapes": shapes}, "operator is required"),
        (whole | {"operator": {"kind": "linear", "in_features": 4}}, "operator.out_features is required"),
        ({"workload": {"operator": operator}}, "workload: shapes is required"),
        (whole | {"trials": 4}, "unknown field trials"),
        (whole | {"budget": {"trials": -1}}, "budget.trials: must be"),
        ({"workload": whole, "shapes": shapes}, "give workload, or operator and shapes in its place, not both"),
        ({"workload": whole} | whole, "give workload, or operator and shapes in its place, not both"),
    ]
    for body, words in faults:
        answer = rig.http.post("/v1/jobs", json=body)
        assert answer.status_code == 422 and answer.json()["detail"].startswith(words), answer.text
        assert not described.is_valid(body)


@one_stack
def test_both_forms_of_a_body_are_one_request(rig):
    others, key = {"budget": {"trials": 2}, "labels": {"team": "search"}}, {"Idempotency-Key": "k"}
    flat = rig.http.post("/v1/jobs", json=rig.workload() | others, headers=key).json()
    assert rig.http.post("/v1/jobs", json={"workload": rig.workload()} | others, headers=key).json()["id"] == flat["id"]
    rig.work(rig.board())
    job = rig.client.job(flat["id"])
    assert (job.state, job.trials_done, job.labels) == ("succeeded", 2, {"team": "search"})
