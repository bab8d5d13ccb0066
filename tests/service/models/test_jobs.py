"""The life of a model's job, with scripted boards."""

import model_jobs as models
import pytest
from sqlalchemy import update
from stacks import fleet_in_full, one_stack

import ragtune
from db.models import Task
from ragtune.runtime.model_bundle import open_model, read_model_manifest
from service import reaper
from service.models import checks
from service.models.knobs import of_kernel
from service.models.variants import graph_of


def kernels(job):
    return job.kernels()[0].kernels


def searched(job):
    return {kernel.label: kernel.trials_done for kernel in kernels(job) if kernel.trials_done}


def is_model(assignment):
    return assignment.workload["operator"]["kind"] == "model"


def test_the_budget_goes_where_the_time_does_and_is_spent_once(rig, tmp_path):
    board, model = models.board(rig), models.upload(rig)
    job = models.submit(rig, model, 18)
    path = f"/v1/workloads/{job.workload_hash}"
    while ("model", "measure") not in board.seen:
        assert rig.http.get(f"{path}/bundle").status_code == rig.http.get(f"{path}/best").status_code == 404
        rig.work(board, stages=1)
    assert rig.http.get(f"{path}/best").status_code == 404
    rig.work(board)

    assert (job.refresh().state, job.trials_done, len(kernels(job))) == ("succeeded", 18, model.kernels)
    assert searched(job) == {"linear+add+gelu": 12, "slice+slice+slice+attention": 6}
    assert {trial.kernel for trial in job.trials()} == {one.kernel for one in kernels(job) if one.trials_done}
    [result], best = job.results, rig.client.best(job.workload_hash)
    assert result.trials_done == 18
    assert result.confirmed and result.speedup > 1.2 and (best.match, best.seconds) == ("exact", result.best_seconds)
    assert sum(kernel.seconds for kernel in kernels(job)) == pytest.approx(result.best_seconds)
    assert sum(kernel.default_seconds for kernel in kernels(job)) == pytest.approx(result.default_seconds)
    assert job.kernels()[0].check == {"reference": "a script", "error": 2e-6, "least_cosine": 0.9999}

    bundle = rig.client.download(job.workload_hash, tmp_path / "a.ragtune")
    assert bundle.read_bytes() == job.download(tmp_path / "b.ragtune").read_bytes()
    with open_model(bundle) as reader:
        parameters = reader.parameters()  # Several pieces, and their digest is right.
        assert sum(parameters.copy(name).nbytes for name in reader.steps.parameters) > 40_000
        for at, kernel in enumerate(reader.manifest.kernels):
            tuned, baseline = kernel.libraries
            assert tuned.schedule == of_kernel(result.schedule, at) and baseline.target.is_baseline

    board.seen.clear()
    again = models.tune(rig, board, model, 18)
    deeper = models.tune(rig, board, models.upload(rig, layers=3, seed=1), 18)
    assert set(board.seen) == {("model", "measure")}
    assert (again.state, again.trials_done, deeper.state, deeper.trials_done) == ("succeeded", 0, "succeeded", 0)
    assert again.results[0].schedule == deeper.results[0].schedule == result.schedule
    assert searched(models.tune(rig, board, model, 36)) == searched(job)


@pytest.mark.full
@one_stack
def test_no_trials_builds_the_defaults_and_leaves_a_faster_best_served(rig):
    board, model = models.board(rig), models.upload(rig)
    first = models.tune(rig, board, model, 0)
    assert (first.state, first.trials_done, first.results[0].speedup) == ("succeeded", 0, 1)
    tuned = models.tune(rig, board, model, 8)
    assert tuned.trials_done == 8 and tuned.results[0].speedup > 1
    assert models.tune(rig, board, model, 0).results[0].schedule == first.results[0].schedule
    assert rig.client.best(first.workload_hash).schedule == tuned.results[0].schedule

    path = f"/v1/workloads/{first.workload_hash}"
    rig.http.post(f"{path}/pin", json={"job": first.id}).raise_for_status()
    assert models.tune(rig, board, model, 8).results[0].speedup > 1
    assert rig.client.best(first.workload_hash).schedule == first.results[0].schedule


@pytest.mark.full
@one_stack
def test_a_knob_is_held_in_each_kernel_that_has_it_and_a_schedule_is_timed_as_given(rig):
    board, model = models.board(rig), models.upload(rig)
    fixed = models.tune(rig, board, model, 8, fix={"tile_rows": 2})
    held = {name: value for name, value in fixed.results[0].schedule.items() if name.endswith(".tile_rows")}
    assert len(held) > 2 and set(held.values()) == {2}
    schedule = fixed.results[0].schedule | {min(held): 3}
    assert models.tune(rig, board, model, None, schedule=schedule).results[0].schedule == schedule
    for fix, message in [({"rows": 2}, "no kernel of this model has the knob"), ({min(held): 999}, "in kernel 1, ")]:
        with pytest.raises(ragtune.RequestError, match=message):
            models.submit(rig, model, fix=fix)


@pytest.mark.full
@one_stack
def test_seconds_are_for_the_whole_job_and_go_first_to_the_heaviest_kernels(rig):
    board, model = models.board(rig), models.upload(rig)
    job = models.submit(rig, model, None, seconds=3600)
    while job.refresh().trials_done < 24:
        rig.work(board, stages=1)
    with rig.service.write() as session:
        session.execute(update(Task).where(Task.kernel.is_(None)).values(deadline=1.0))
    reaper.reap(rig.service)
    rig.work(board)
    assert job.refresh().state == "succeeded" and job.trials_done <= 40
    assert searched(job)["linear+add+gelu"] > searched(job)["slice+slice+slice+attention"] and len(searched(job)) == 2
    assert models.tune(rig, board, model, None, seconds=3600).trials_done == 0


@fleet_in_full
def test_cancelling_keeps_the_best_model_that_was_checked(rig, monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "CHECK_SECONDS", 0)
    board, model = models.board(rig), models.upload(rig)
    early = models.submit(rig, model, 1000)
    rig.work(board, stages=3)
    assert (early.cancel().state, early.results, board.claim()) == ("cancelled", [], None)
    with pytest.raises(ragtune.RequestError):
        early.download(tmp_path / "a.ragtune")

    job = models.submit(rig, model, 1000)
    while not (job.refresh().results and job.results[0].speedup > 1):
        rig.work(board, stages=1)
    [result] = job.cancel().results
    assert not result.confirmed and rig.client.best(job.workload_hash).schedule == result.schedule
    assert read_model_manifest(job.download(tmp_path / "a.ragtune")).operator == job.operator
    assert board.claim() is None


@pytest.mark.full
@one_stack
def test_a_check_whose_lease_lapses_goes_to_another_board_which_gets_only_its_models_pieces(rig):
    one, other = models.board(rig), models.board(rig, "other")
    job, foreign = models.submit(rig, models.upload(rig), 0), models.upload(rig, seed=5)
    while True:
        rig.step()
        if is_model(held := one.claim()):
            break
        one.run(held)
    lease = f"{one.path}/rounds/{held.round_id}/attempts/{held.attempt}/blobs"
    for digest, status in ((job.operator.digest, 200), (foreign.digest, 404)):
        with rig.service.read() as session:
            piece = graph_of(session, {"digest": digest}).parameters[-1]
        assert rig.http.get(f"{lease}/{piece}").status_code == status
    rig.lapse()
    assert one.call(held, "reports").status_code == 409
    rig.work(other)
    assert (job.refresh().state, job.results[0].device) == ("succeeded", "other")


@pytest.mark.parametrize(
    ("is_faulty", "message"),
    [
        (is_model, "the check of the whole model failed with wrong_result: as scripted"),
        (lambda assignment: "erf" in str(assignment.workload), r"in kernel \d, the default schedule failed"),
    ],
)
@one_stack
def test_a_wrong_model_or_kernel_fails_the_job_and_nothing_is_offered(rig, is_faulty, message):
    board = models.board(rig)
    board.fault = lambda assignment, order: assignment.stage == "measure" and is_faulty(assignment) and "wrong_result"
    job = models.tune(rig, board, models.upload(rig), 1000)
    with pytest.raises(ragtune.JobError, match=message):
        job.wait(0)
    assert job.trials_done <= 16 and not job.results
    assert rig.http.get(f"/v1/workloads/{job.workload_hash}/bundle").status_code == 404


@pytest.mark.full
@one_stack
def test_each_class_gets_its_own_tasks_and_one_bundle_holds_both(rig, tmp_path):
    boards = models.board(rig), models.board(rig, "pi", model="beta", arch="aarch64")
    job = models.submit(rig, models.upload(rig, layers=1), 4, devices=["one", "pi"])
    rig.work(*boards)
    assert (job.refresh().trials_done, len(job.results), len(job.kernels())) == (8, 2, 2)
    for kernel in read_model_manifest(job.download(tmp_path / "a.ragtune")).kernels:
        assert sorted(library.target.arch for library in kernel.libraries) == ["aarch64"] * 2 + ["x86_64"] * 2


@pytest.mark.full
@one_stack
def test_a_model_with_a_withdrawn_kernel_is_withdrawn_whoever_checked_it(rig):
    bad = models.board(rig, "bad", token=rig.token("device", "bad"))
    good, model = models.board(rig, "good", token=rig.token("device", "good")), models.upload(rig, layers=1)
    models.tune(rig, bad, models.upload(rig, layers=1, seed=1), 4)
    job = models.tune(rig, good, model, 4)
    assert set(good.seen) == {("model", "measure")} and job.results[0].device == "good"
    rig.client.revoke_device("bad", withdraw=True)
    with pytest.raises(ragtune.RequestError, match="no checked result"):
        rig.client.best(job.workload_hash)
    assert not job.refresh().results and models.tune(rig, good, model, 4).trials_done == 4


@one_stack
def test_what_cannot_run_is_refused_and_long_lengths_are_cut(rig):
    model = models.upload(rig, layers=1)
    with pytest.raises(ragtune.RequestError, match=r"there is no model '0{64}' here: upload it"):
        models.submit(rig, ragtune.records.Record(digest="0" * 64))
    rig.board()
    job = models.submit(rig, model, lengths=[7, 40, 41, 900])
    assert "has 40 positions and the lengths reach 900, so 50.0% of them were cut" in job.note
    shapes = rig.http.get(f"/v1/workloads/{kernels(job)[0].workload_hash}").json()["shapes"]
    assert shapes["histogram"] == {"7": 1, "40": 3} and models.submit(rig, model).note is None


@fleet_in_full
def test_calibration_samples_make_a_workload_of_their_own(rig, tmp_path):
    board, model = models.board(rig), models.upload(rig, layers=1)
    one, same, other = (models.calibrate(rig, model, seed, layers=1) for seed in (0, 0, 1))
    assert one == same and one.digest != other.digest and all(0 < layer.error < 0.05 for layer in one.layers)
    jobs = [models.submit(rig, model, 0, precision="int8", calibration=digest) for digest in (None, other.digest)]
    assert all(job.cancel().state == "cancelled" for job in jobs)
    job = models.tune(rig, board, model, 0, precision="int8", calibration=one.digest)
    assert len({each.workload_hash for each in (job, *jobs)}) == 3 and job.kernels()[0].calibration == one.layers
    with open_model(job.download(tmp_path / "a.ragtune")) as reader:
        assert [layer.model_dump() for layer in reader.steps.calibration] == one.layers and reader.parameters()
    for options, message in [({"precision": "int8"}, "send the samples"), ({}, "the precision is float32")]:
        with pytest.raises(ragtune.InputError, match=message):
            models.submit(rig, model, calibration="0" * 64, **options)
    with pytest.raises(ragtune.RequestError, match="has no samples"):
        rig.client.calibrate(model.digest, b"\n")
