"""The life of a job with a quality, with a real menu and a scripted board."""

import base64
import json
from unittest import mock

import model_jobs as models
import pytest
from models import write_model
from quality import texts
from stacks import one_stack

import ragtune
from ragtune.runtime.model_bundle import open_model
from service.models import importer, importing
from wire.assembly import Assembly, ModelGraph, read_assembly, write_assembly

pytestmark = one_stack
PLAN = {"fusion": "norm_after", "precision.0": "int8", "precision.3": "int8", "chunk_tokens": 192}


@pytest.fixture(autouse=True)
def _imports_in_process():
    with (
        mock.patch.object(importing, "_in_a_child", importer.compile_upload),
        mock.patch.object(importer, "make_probes", return_value=b"probes"),
    ):
        yield


def quality_of(measured):
    return {"metric": "cosine", "measured": measured, "top10_overlap": 0.97, "held_out": 48}


def planning_board(rig, name="one", reaches=0.9995, **facts):
    """It picks `PLAN`, and `plans` counts how often."""
    board = models.board(rig, name, **facts)
    report_on_the_rest, board.plans = board.report_on, 0

    def report_on(assignment, order):
        if assignment.menu:
            graph, built = ModelGraph.model_validate(assignment.menu), []
            for kernel in graph.kernels:
                workload = ragtune.Workload(operator=kernel, shapes={"lengths": [1]}).to_json()
                own = assignment.model_copy(update={"workload": workload, "menu": None})
                built.append(base64.b64decode(report_on_the_rest(own, order)["bundle"]))
            return {"trial_id": order.id, "bundle": base64.b64encode(write_assembly(Assembly(graph, built))).decode()}
        if assignment.workload["operator"]["kind"] != "model":
            return report_on_the_rest(assignment, order)
        if assignment.control:
            report = report_on_the_rest(assignment, order)
            report.get("findings", {})["quality"] = quality_of(0.9994)
            return report
        board.plans += 1
        path = f"{board.path}/rounds/{assignment.round_id}/attempts/{assignment.attempt}/blobs/{order.bundle}"
        menu = read_assembly(board.http.get(path).content).graph.menu
        plan = menu.plan_from(PLAN)
        report = {
            "knobs": PLAN | plan.knobs(),
            "layers": [
                {"layer": a.name, "precision": b.precision} for a, b in zip(menu.layers, plan.layers, strict=True)
            ],
            "frontier": [{"name": "mix", "seconds": 0.1, "quality": reaches, "chosen": True}],
        }
        findings = {"reference": "a script", "least_cosine": 1, "quality": quality_of(reaches), "plan": report}
        return {"trial_id": order.id, "findings": findings}

    board.report_on = report_on
    return board


@pytest.fixture
def workload(rig, tmp_path):
    model = rig.client.upload_model(write_model(tmp_path / "model", layers=1))
    sent = rig.client.upload_texts(model.digest, texts())
    operator = {"kind": "model", "digest": model.digest, "texts": sent.digest, "quality": 0.999}
    return {"operator": operator, "shapes": sent["shapes"]}


def tune(rig, board, workload, trials=8, **options):
    job = rig.client.submit(workload, trials, strategy="random", **options)
    rig.work(board)
    return job.refresh()


def test_a_plan_is_searched_once_and_its_kernels_are_then_tuned(rig, workload, tmp_path):
    board = planning_board(rig)
    job = rig.client.submit(workload, 8, strategy="random")
    assert (job.quality.asked, job.quality.measured, job.kernels()[0].kernels) == (0.999, None, [])
    rig.work(board, stages=2)
    assert board.plans == 1 and rig.http.get(f"/v1/jobs/{job.id}/bundle").status_code == 404
    rig.work(board)

    assert (job.refresh().state, job.trials_done, job.quality) == (
        "succeeded",
        8,
        quality_of(0.9994) | {"asked": 0.999},
    )
    assert [layer.precision for layer in job.layers] == ["int8", "float32", "float32", "int8", "float32"]
    assert PLAN.items() <= job.results[0].schedule.items() and job.frontier[0].chosen
    with open_model(job.download(tmp_path / "a.ragtune")) as reader:
        assert [each.stored for each in reader.steps.parameters.values()].count("int8") == 2 and reader.parameters()
        assert (
            reader.manifest.plan.items() < job.results[0].schedule.items()
            and reader.manifest.plan["precision.3"] == "int8"
        )
        assert [each.chunk_tokens for each in reader.manifest.chunkings.values()] == [192]
        assert any("linear" in call.label and "layer_norm" in call.label for call in reader.steps.calls)

    again = tune(rig, board, workload)
    assert (again.state, again.trials_done, again.layers, board.plans) == ("succeeded", 0, job.layers, 1)
    timed = tune(rig, board, workload, None, schedule=job.results[0].schedule)
    assert (timed.results[0].schedule, board.plans) == (job.results[0].schedule, 1)
    exact = tune(rig, board, workload, None, schedule={"precision.0": "float32"})
    assert exact.state == "succeeded" and rig.client.best(job.workload_hash).schedule == job.results[0].schedule


@pytest.mark.full
def test_a_result_that_misses_the_quality_is_never_served(rig, workload):
    board = planning_board(rig)
    is_checked = lambda assignment: assignment.workload["operator"]["kind"] == "model"  # noqa: E731
    board.fault = lambda assignment, order: (
        is_checked(assignment) and order.bundle != assignment.control and not order.baseline and "wrong_result"
    )
    job = tune(rig, board, workload)
    assert (job.state, job.results[0].speedup) == ("succeeded", 1)

    workload["operator"]["quality"] = 0.9991
    board.fault = lambda assignment, order: is_checked(assignment) and "wrong_result"
    job = tune(rig, board, workload)
    assert job.state == "failed" and rig.http.get(f"/v1/workloads/{job.workload_hash}/bundle").status_code == 404


def test_what_cannot_be_done_says_what_to_do(rig, workload):
    board = planning_board(rig, reaches=0.998)
    job = tune(rig, board, workload)
    assert (
        (job.state, job.bad_input) == ("failed", True)
        and "cannot be reached" in job.error
        and "Ask for less" in job.error
    )
    rig.board("two", model="beta")
    for changes, options, message in [
        ({"texts": "0" * 64}, {}, "send the texts first"),
        ({"quality": 1}, {}, "below 1"),
        ({"precision": "int8"}, {}, "leave precision out"),
        ({"texts": None}, {}, "send some for the model"),
        ({}, {"devices": ["one", "two"]}, "one device class at a time"),
        ({}, {"fix": {"precision.0": "int8"}}, "give a whole schedule"),
        ({}, {"schedule": {"precision.0": "int4"}}, "layer 0 .* may be: float32; int8 smoothed by"),
        ({}, {"fix": {"chunk_tokens": 0}}, "chunk_tokens"),
    ]:
        with pytest.raises(ragtune.RagtuneError, match=message):
            rig.client.submit(workload | {"operator": workload["operator"] | changes}, **options)


@pytest.mark.full
def test_its_history_moves_with_the_plan(rig, laptop, workload):
    board = planning_board(rig)
    jobs = [rig.client.submit(workload).cancel(), tune(rig, board, workload)]
    export = rig.http.get("/v1/history").content
    added = laptop.http.post("/v1/history", content=export, headers={"Content-Type": "application/x-ndjson"}).json()
    assert added.get("jobs") == 2 and json.loads(export.splitlines()[0])["version"] == 3, added
    for job in jobs:
        moved = laptop.client.job(job.id)
        assert (moved.quality, moved.layers, moved.frontier) == (job.quality, job.layers, job.frontier)
