"""Scripted boards whose times follow a rule that no prior knows."""

import gzip
import subprocess
import sys

import pytest
from stacks import fleet_in_full, one_stack

import ragtune
from db.models import CostModel, DeviceRates
from service.costmodels import learning

LENGTHS = ([20, 90], [30, 50], [70, 200], [8, 300])


def quirk(order):
    schedule = order.schedule
    return (
        0.5 + 0.06 * abs(schedule["tile_rows"] - 3) + 0.2 * abs(schedule["tile_vectors"] - 2) + 0.1 / schedule["unroll"]
    )


def fill_history(rig, board, lengths=LENGTHS):
    return [rig.tune(board, 25, lengths=each, seed=each[0]) for each in lengths]


def cpu_model(rig):
    return next(model for model in rig.client.cost_models() if model.backend == "cpu")


@fleet_in_full
def test_the_service_learns_from_its_history_and_forgets_what_is_withdrawn(rig):
    board, new = rig.board(), rig.workload([40, 120])
    board.relative = quirk
    jobs = fill_history(rig, board)
    before, guess = cpu_model(rig), rig.client.best(new, predict=True)
    assert (before.in_use, bool(before.held_out), before.versions) == ("prior", True, [])
    assert {grade.workload for grade in before.tuned_since} == {job.workload_hash for job in jobs}

    learning.learn_if_due(rig.service)
    learning.learn_if_due(rig.service)
    after = cpu_model(rig)
    [version] = after.versions
    assert (after.in_use, version.state, version.trials, after.tuned_since) == ("trained", "promoted", 100, [])
    assert version.rank_correlation > max(0.6, version.incumbent_rank_correlation + 0.2)
    assert {grade.workload for grade in after.held_out} == {job.workload_hash for job in jobs}
    assert quirk(rig.client.best(new, predict=True)) < quirk(guess) - 0.1

    other = {**new, "operator": {**new["operator"], "out_features": 192}}
    job = rig.client.submit(other, 9)
    rig.work(board)
    _, *hinted, first = job.trials()[:4]
    assert all(trial.predicted is None and trial.relative < 0.8 for trial in hinted)
    assert first.predicted > 1 > first.relative

    with rig.service.read() as session:
        import xgboost

        booster = xgboost.Booster(model_file=bytearray(gzip.decompress(session.get(CostModel, ("cpu", 1)).model)))
    assert "change.log_cycles" in booster.feature_names

    rig.client.revoke_device("one", withdraw=True)
    learning.learn_if_due(rig.service)
    assert (cpu_model(rig).in_use, cpu_model(rig).versions[0].state) == ("prior", "retired")


@pytest.mark.full
@one_stack
def test_a_version_that_ranks_no_better_is_not_promoted(rig):
    board = rig.board()
    board.relative = quirk
    fill_history(rig, board)
    assert learning.learn(rig.service, "cpu") == 1
    assert learning.learn(rig.service, "cpu") is None
    board.relative = lambda order: 1.0
    fill_history(rig, board, [[11], [22], [33]])
    assert learning.learn(rig.service, "cpu") == 2
    model = cpu_model(rig)
    assert (model.version, [each.state for each in model.versions]) == (1, ["rejected", "promoted"])
    assert len(model.tuned_since) == 3


@one_stack
def test_times_that_are_not_real_teach_nothing(rig):
    board = rig.board(model="emulated cortex-a76", arch="aarch64", timing="emulated")
    board.relative = quirk
    for length in (5, 50, 500):
        rig.tune(board, 12, lengths=[length])
    assert learning.learn(rig.service, "cpu") is None
    assert cpu_model(rig).tuned_since == []


def test_best_predicts_only_when_asked_and_only_what_was_never_tuned(rig):
    board, workload = rig.board(), rig.workload()
    guess = rig.client.best(workload, predict=True)
    assert (guess.match, guess.seconds, rig.client.best(workload).match) == ("predicted", None, "default")
    assert guess.predicted_speedup >= 1
    job = rig.tune(board, None, schedule=guess.schedule)
    assert (job.state, rig.client.best(workload, predict=True).match) == ("succeeded", "exact")
    assert rig.client.best(rig.workload([77]), predict=True).match == "predicted"
    with pytest.raises(ragtune.RequestError, match="no board or device class"):
        rig.client.best(workload, "nowhere", predict=True)


@one_stack
@pytest.mark.full
def test_a_job_ends_when_no_gain_is_left_unless_its_trials_were_asked_for(rig):
    board = rig.board()
    board.relative = lambda order: 1.5
    assert rig.tune(board, None, strategy="model").trials_done in range(32, 64)
    assert rig.tune(board, 25, strategy="model").trials_done == 25


def test_a_class_keeps_the_best_rates_that_were_measured(rig):
    board = rig.board()
    scripted = board.report_on
    for multiply_adds, read_bytes in ((4e10, 1e10), (2e10, 3e10), (-1, 9e10)):
        rates = {"multiply_adds": multiply_adds, "read_bytes": read_bytes}

        def report_on(assignment, order, rates=rates):
            report = scripted(assignment, order)
            report.get("measurement", {})["rates"] = rates
            return report

        board.report_on = report_on
        rig.tune(board, 0)
    with rig.service.read() as session:
        stored = session.get(DeviceRates, "alpha-avx2")
        assert (stored.multiply_adds, stored.read_bytes) == (4e10, 3e10)


def test_the_commands_work_on_a_fresh_install(cli):
    lines = cli.run("costmodel", "report").stdout.splitlines()
    assert lines[0] == "The cpu back end uses the prior that ships."
    assert lines[-1].startswith("median")
    assert "Nothing was trained" in cli.run("costmodel", "train").stdout


def test_the_api_and_a_search_step_load_no_xgboost():
    code = (
        "import sys, service.app, service.jobs.step, tuner.costmodel.ranker as ranker;"
        "ranker.prior('cpu').scores([{}]); sys.exit('xgboost' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
