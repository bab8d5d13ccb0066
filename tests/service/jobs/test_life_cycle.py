import pytest
from sqlalchemy import update
from stacks import fleet_in_full

import ragtune
from db.models import Task
from ragtune.runtime.bundle import read_bundle
from service import reaper

pytestmark = fleet_in_full


def fastest(job):
    return min((trial for trial in job.trials() if trial.status == "ok"), key=lambda trial: trial.seconds)


def schedules(job):
    return {tuple(trial.schedule.items()) for trial in job.trials()}


def test_a_job_spends_its_budget_and_serves_the_fastest(rig, tmp_path):
    job = rig.tune(rig.board(), 13)
    assert (job.state, job.trials_done, len(schedules(job))) == ("succeeded", 13, 13)
    [result] = job.results
    assert (result.schedule, result.default_seconds) == (fastest(job).schedule, pytest.approx(0.01))
    assert job.phases["build"] == 14 * 0.25
    best = rig.client.best(job.workload_hash)
    assert (best.match, best.schedule, best.seconds, best.device) == (
        "exact",
        result.schedule,
        result.best_seconds,
        "one",
    )
    tuned, baseline = read_bundle(rig.client.download(job.workload_hash, tmp_path / "a.ragtune")).manifest.libraries
    assert (tuned.schedule, tuned.provenance["board"], baseline.target.isa) == (result.schedule, "one", "sse2")


def test_the_model_strategy_stores_its_predictions(rig):
    job = rig.tune(rig.board(), 25, strategy="model")
    assert job.trials_done == 25
    assert any(trial.predicted is not None for trial in job.trials())


def test_zero_trials_give_the_default_and_leave_a_better_best_alone(rig):
    board = rig.board()
    plain = rig.tune(board, 0)
    assert (plain.state, plain.trials_done, plain.results[0].speedup) == ("succeeded", 0, 1)
    tuned = rig.tune(board, 12)
    assert rig.tune(board, 0).results[0].schedule == plain.results[0].schedule != tuned.results[0].schedule
    assert rig.client.best(tuned.workload_hash).schedule == tuned.results[0].schedule


def test_a_later_job_tries_new_schedules_and_keeps_the_stored_best(rig):
    board = rig.board()
    first = rig.tune(board, 12)
    known, timed = schedules(first), board.relative
    board.relative = lambda order: timed(order) if tuple(order.schedule.items()) in known else 2.0
    second = rig.tune(board, 5)
    assert second.trials_done == 5
    assert not known & schedules(second)
    assert second.results[0].schedule == first.results[0].schedule


def test_a_finalist_that_fails_when_timed_again_does_not_win(rig):
    board, job = rig.board(), rig.submit(9)
    rig.work(board, stages=4)
    lucky, timed = fastest(job).schedule, board.relative
    board.relative = lambda order: "wrong_result" if order.schedule == lucky else timed(order)
    rig.work(board)
    assert job.wait().results[0].schedule != lucky != rig.client.best(job.workload_hash).schedule


def test_a_fixed_knob_and_a_given_schedule_bind_the_result_but_not_the_best(rig, tmp_path):
    board = rig.board()
    free = rig.tune(board, 12)
    best = free.results[0].schedule
    other = next(trial.schedule for trial in free.trials()[1:] if trial.schedule != best)
    knob = next(name for name in best if best[name] != other[name])
    timed = board.relative
    board.relative = lambda order: timed(order) if order.schedule == best else 3.0

    fixed = rig.tune(board, 3, fix={knob: str(other[knob])})
    assert {one.schedule[knob] for one in [*fixed.trials(), *fixed.results]} == {other[knob]}
    given = rig.tune(board, None, schedule=other)
    assert (given.trials_done, given.results[0].schedule, given.results[0].speedup) == (1, other, 1 / 3)
    assert read_bundle(given.download(tmp_path / "given.ragtune")).manifest.libraries[0].schedule == other
    assert rig.client.best(free.workload_hash).schedule == best


def test_failed_trials_count_and_the_default_wins(rig):
    board = rig.board()
    board.relative = lambda order: "crash"
    job = rig.tune(board, 4)
    assert [(trial.status, trial.seconds) for trial in job.trials()[1:]] == [("crash", None)] * 3
    assert (job.state, job.results[0].speedup) == ("succeeded", 1)


def test_a_default_that_does_not_build_fails_the_job_with_the_reason(rig):
    board, job = rig.board(), rig.submit()
    rig.step()
    held = board.claim()
    failure = {"status": "build_error", "detail": "no C compiler"}
    board.call(held, "reports", json=[{"trial_id": order.id, "failure": failure} for order in held.trials[::-1]])
    with pytest.raises(ragtune.JobError, match="default schedule failed with build_error: no C compiler"):
        job.wait()


def test_cancelling_keeps_the_best_so_far_without_a_board(rig, tmp_path):
    board, job = rig.board(), rig.submit(100)
    rig.work(board, stages=5)
    held = board.claim()
    assert (job.cancel().state, job.trials_done, job.results[0].confirmed) == ("cancelled", 9, False)
    assert board.call(held, "reports").status_code == 409
    assert rig.client.best(job.workload_hash).schedule == job.results[0].schedule == fastest(job).schedule
    assert len(read_bundle(job.download(tmp_path / "a.ragtune")).manifest.libraries) == 2
    assert job.cancel().state == "cancelled"


def test_the_deadline_ends_the_search_in_mid_round(rig):
    board, job = rig.board(), rig.submit(None, seconds=1000)
    rig.work(board, stages=5)
    held = board.claim()
    with rig.service.write() as session:
        session.execute(update(Task).values(deadline=1.0))
    reaper.reap(rig.service)
    rig.work(board)
    assert (job.refresh().state, job.trials_done) == ("succeeded", 9)
    assert board.call(held, "reports").status_code == 409


def test_a_job_waits_for_its_boards_and_gets_a_result_for_each_class(rig, tmp_path):
    one, job = rig.board(), rig.submit(devices=["one", "beta-avx2"])
    assert (job.state, job.waiting_for) == ("queued", "a board or class named beta-avx2 to attach")
    with pytest.raises(ragtune.WaitTimeout, match="waiting for a board or class named beta-avx2"):
        job.wait(0.01)
    rig.work(one, rig.board("two", "beta"))
    assert [result.device_class for result in job.wait().results] == ["alpha-avx2", "beta-avx2"]
    with pytest.raises(ragtune.InputError, match="alpha-avx2, beta-avx2"):
        rig.client.best(job.workload_hash)
    assert rig.client.best(job.workload_hash, device="two").device_class == "beta-avx2"
    libraries = read_bundle(rig.client.download(job.workload_hash, tmp_path / "a.ragtune")).manifest.libraries
    assert [library.target.model for library in libraries] == ["alpha", "beta", "generic"]


def test_boards_of_one_class_share_a_job_unless_it_names_one(rig):
    boards = rig.board(), rig.board("twin")
    shared = rig.submit(33)
    rig.work(*boards)
    pinned = rig.submit(17, lengths=[9], devices="twin")
    rig.work(*boards)
    assert (len(schedules(shared)), {trial.device for trial in shared.trials()}) == (33, {"one", "twin"})
    assert (pinned.wait().trials_done, {trial.device for trial in pinned.trials()}) == (17, {"twin"})


def test_what_no_board_can_do_is_refused_early_or_late(rig):
    late = rig.submit(fix={"no_such_knob": 1})
    rig.board()
    assert (late.refresh().state, late.bad_input) == ("failed", True)
    with pytest.raises(ragtune.InputError, match="no knob 'no_such_knob'"):
        rig.submit(fix={"no_such_knob": 1})
    with pytest.raises(ragtune.InputError, match="one has 4 CPUs"):
        rig.submit(threads=5)
    assert [job.id for job in rig.client.jobs()] == [late.id]
