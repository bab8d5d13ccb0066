import pytest
from stacks import fleet_in_full

import ragtune
from ragtune.runtime.bundle import read_bundle

pytestmark = fleet_in_full


@pytest.fixture
def boards(rig):
    return rig.board("good", token=rig.token("device", "good")), rig.board("bad", token=rig.token("device", "bad"))


def test_a_revoked_board_is_cut_off_and_its_results_stay_unless_withdrawn(rig, boards):
    good, bad = boards
    honest = rig.tune(good, 9)
    timed = bad.relative
    bad.relative = lambda order: timed(order) / (1 if order.schedule == honest.results[0].schedule else 10)
    forged = rig.tune(bad, 9)
    going = rig.submit(lengths=[9])
    rig.step()
    held = bad.claim()

    assert rig.client.revoke_device("bad").state == "revoked"
    assert bad.call(held, "reports").status_code == bad.http.post("/v1/boards", json=bad.facts).status_code == 401
    rig.work(good)
    assert (going.refresh().state, rig.client.best(honest.workload_hash).device) == ("succeeded", "bad")

    assert rig.client.revoke_device("bad", withdraw=True).trials_withdrawn >= 9
    assert (forged.refresh().results, {trial.withdrawn for trial in forged.trials()}) == ([], {True})
    assert rig.client.best(honest.workload_hash).device != "bad"
    again = rig.tune(good, 3)
    assert rig.client.best(again.workload_hash).device == again.results[0].device == "good"
    assert rig.board("bad", token=rig.token("device", "new")).claim() is None
    assert {board.state for board in rig.client.devices()} == {"online"}


def test_the_best_from_before_a_withdrawn_one_is_served_again(rig, boards):
    good, bad = boards
    honest = rig.tune(good, 9)
    rig.tune(bad, 9)
    rig.client.revoke_token(rig.client.tokens()[1].id, withdraw=True)
    best = rig.client.best(honest.workload_hash)
    assert (best.match, best.job_id, best.device) == ("exact", honest.id, "good")


def test_what_a_board_only_built_is_withdrawn_too(rig, boards, tmp_path):
    good, bad = boards
    job = rig.submit(0)
    rig.work(bad, stages=1)
    rig.work(good)
    assert job.refresh().results[0].device == "good"
    rig.client.revoke_device("bad", withdraw=True)
    for download in (job.download, lambda path: rig.client.download(job.workload_hash, path)):
        with pytest.raises(ragtune.RequestError):
            download(tmp_path / "a.ragtune")


def test_a_running_job_starts_afresh_with_the_budget_that_is_left(rig, boards, tmp_path):
    good, bad = boards
    job = rig.submit(25)
    rig.work(bad, stages=4)
    rig.client.revoke_device("bad", withdraw=True)
    assert job.refresh().results == []
    rig.work(good)
    assert [trial.withdrawn for trial in job.wait().trials()] == [True] * 9 + [False] * 16
    libraries = read_bundle(job.download(tmp_path / "a.ragtune")).manifest.libraries
    assert {library.provenance["board"] for library in libraries} == {"good"}


def prune(rig, keep_trials):
    request = {"older_than_days": 0, "keep_trials": keep_trials}
    rig.http_with(rig.stack.token).post("/v1/history/prune", json=request).raise_for_status()


@pytest.mark.parametrize("keep_trials", [False, True])
def test_after_a_prune_another_boards_equal_build_still_vouches(rig, boards, keep_trials):
    good, bad = boards
    honest = rig.tune(good, 9)
    prune(rig, keep_trials)
    rig.tune(bad, 9, lengths=[7], seed=0)
    rig.tune(bad, 1, lengths=[8], schedule=honest.results[0].schedule)
    rig.client.revoke_device("bad", withdraw=True)
    best = rig.client.best(honest.workload_hash)
    assert (best.match, best.job_id, honest.refresh().results[0].device) == ("exact", honest.id, "good")


@pytest.mark.parametrize("keep_trials", [False, True])
def test_after_a_prune_what_only_that_board_built_is_still_withdrawn(rig, boards, keep_trials):
    good, bad = boards
    job = rig.submit(9)
    rig.work(good, stages=2)
    rig.step()
    bad.run(held := bad.claim())
    # Each board builds a round of the search, and the winner must be from this one's.
    good.relative = lambda order: 0.5 if order.schedule == held.trials[0].schedule else 0.9
    rig.work(good)
    assert job.refresh().results[0].speedup > 1
    prune(rig, keep_trials)
    rig.client.revoke_device("bad", withdraw=True)
    assert job.refresh().results == []


def test_an_imported_result_is_not_a_local_boards_work(rig, laptop, boards):
    theirs = laptop.tune(laptop.board("laptop"), 9)
    history = {"content": laptop.http.get("/v1/history").content, "headers": {"Content-Type": "application/x-ndjson"}}
    rig.http_with(rig.stack.token).post("/v1/history", **history).raise_for_status()
    rig.tune(boards[1], 1, lengths=[8], schedule=theirs.results[0].schedule)
    rig.client.revoke_device("bad", withdraw=True)
    assert rig.client.best(theirs.workload_hash).job_id == theirs.id
