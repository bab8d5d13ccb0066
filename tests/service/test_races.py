"""Two requests at once. The first is held just before a statement, and the second runs as far as it can."""

import threading
from concurrent.futures import ThreadPoolExecutor

import model_jobs as models
import pytest
from sqlalchemy import event, text
from stacks import fleet_in_full

import ragtune
from db import uploads
from ragtune.runtime.bundle import read_bundle
from service.history.reading import Export

_WAITING = text("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()")


@pytest.fixture
def race(rig, until):
    database = rig.service.database

    def run(first, before, second):
        """`before` is part of a writer's statement. A refusal is given as its status."""
        held, go, queued = threading.Event(), threading.Event(), threading.Event()

        def hold(connection, cursor, statement, *rest):
            if held.is_set() and statement == "BEGIN IMMEDIATE":
                queued.set()
            elif before in statement and not held.is_set():
                held.set()
                assert go.wait(60)

        def is_blocked():
            if database.engine.name == "sqlite":
                return queued.is_set()
            return database.glance(lambda connection: connection.scalar(_WAITING))

        event.listen(database.writer, "before_cursor_execute", hold)
        with ThreadPoolExecutor(2) as pool:
            try:
                one = pool.submit(outcome, first)
                until(lambda: held.is_set() or one.done())
                assert held.is_set(), one.result()
                other = pool.submit(outcome, second)
                until(lambda: other.done() or is_blocked())
            finally:
                go.set()
        event.remove(database.writer, "before_cursor_execute", hold)
        return one.result(), other.result()

    return run


def outcome(request):
    try:
        return request()
    except ragtune.ServiceError as error:
        assert error.status < 500, error
        return error.status


def slowest(job):
    return max(job.trials(), key=lambda trial: trial.seconds)


def about_to_end(rig, board, relative, seed):
    """A job whose own schedules take this share of the default's time, and the call that ends its final round."""
    board.relative = lambda order: relative
    job = rig.submit(2, seed=seed)
    while True:
        rig.step()
        if (assignment := board.claim()).final and assignment.stage == "measure":
            return job, lambda: board.run(assignment)
        board.run(assignment)


@pytest.mark.full
@pytest.mark.parametrize("pin_is_first", [True, False])
def test_a_pin_holds_against_a_job_that_ends_at_that_moment(rig, race, pin_is_first):
    board = rig.board()
    job = rig.tune(board, 3)
    trial, (second, end) = slowest(job), about_to_end(rig, board, 0.1, seed=1)
    requests = [end, lambda: rig.client.pin(job.workload_hash, trial=trial.id)]
    race(requests[pin_is_first], "INSERT INTO bests", requests[not pin_is_first])
    best = rig.client.best(job.workload_hash)
    assert (second.refresh().state, best.trial_id, best.pinned) == ("succeeded", trial.id, True)


@fleet_in_full
@pytest.mark.parametrize("faster_is_first", [True, False])
def test_of_two_jobs_that_end_at_once_the_faster_result_is_served(rig, race, faster_is_first):
    slower, end_slower = about_to_end(rig, rig.board("one"), 0.8, seed=1)
    faster, end_faster = about_to_end(rig, rig.board("two"), 0.1, seed=2)
    requests = [end_slower, end_faster]
    race(requests[faster_is_first], "INSERT INTO bests", requests[not faster_is_first])
    assert [job.refresh().results[0].speedup for job in (slower, faster)] == pytest.approx([1.25, 10])
    assert rig.client.best(faster.workload_hash).job_id == faster.id


@pytest.mark.full
def test_a_pin_holds_against_a_promotion(rig, race):
    job = rig.tune(rig.board(), 3)
    one, other = job.trials()[1:]
    _, promotion = race(
        lambda: rig.client.pin(job.workload_hash, trial=one.id),
        "INSERT INTO bests",
        lambda: rig.client.promote(job.workload_hash, trial=other.id),
    )
    assert (promotion, rig.client.best(job.workload_hash).trial_id) == (409, one.id)


@pytest.mark.full
def test_a_trial_that_is_pinned_while_its_board_is_withdrawn_is_not_served(rig, race):
    job = rig.tune(rig.board(), 3)
    trial = slowest(job)
    race(
        lambda: rig.client.pin(job.workload_hash, trial=trial.id),
        "INSERT INTO bests",
        lambda: rig.client.revoke_device("one", withdraw=True),
    )
    assert [(change.reason, change.withdrawn) for change in rig.client.bests(job.workload_hash)] == [
        ("pin", True),
        ("final", True),
    ]


@pytest.mark.full
def test_a_trial_that_is_promoted_during_a_prune_stays_whole(rig, race):
    job = rig.tune(rig.board(), 4)
    trial = slowest(job)
    race(
        lambda: rig.client.promote(job.workload_hash, trial=trial.id), "INSERT INTO bests", lambda: rig.client.prune(0)
    )
    assert [each.id for each in job.trials()] == [trial.id]
    assert served_schedule(rig, job) == trial.schedule


def served_schedule(rig, job):
    bundle = rig.http.get(f"/v1/workloads/{job.workload_hash}/bundle").raise_for_status().content
    return read_bundle(bundle).manifest.libraries[0].schedule


@pytest.fixture
def pinned_elsewhere(laptop):
    job = laptop.tune(laptop.board(), 4)
    laptop.client.pin(job.workload_hash, trial=(trial := slowest(job)).id)
    return job, trial, laptop.client.history()


@fleet_in_full
def test_a_prune_between_an_import_s_jobs_and_its_bests_loses_no_pin(rig, pinned_elsewhere, monkeypatch):
    job, trial, history = pinned_elsewhere
    lineages, pruned = Export.lineages, []
    monkeypatch.setattr(Export, "lineages", lambda export: pruned.append(rig.client.prune(0)) or lineages(export))
    assert rig.client.import_history(history).skipped_changes == 0 and pruned[-1].trials > 3
    assert rig.client.best(job.workload_hash).pinned and served_schedule(rig, job) == trial.schedule


@pytest.mark.full
@pytest.mark.parametrize("prune_is_first", [True, False])
def test_a_prune_leaves_a_binary_that_an_import_shares(rig, race, pinned_elsewhere, prune_is_first):
    job, trial, history = pinned_elsewhere
    assert slowest(rig.tune(rig.board(), 4, lengths=[9])).schedule == trial.schedule
    requests = [lambda: rig.client.import_history(history), lambda: rig.client.prune(0)]
    before = "DELETE FROM blobs" if prune_is_first else "INSERT INTO trials"
    race(requests[prune_is_first], before, requests[not prune_is_first])
    assert served_schedule(rig, job) == trial.schedule


@pytest.mark.full
def test_a_prune_does_not_take_what_was_imported_after_its_preview(rig, pinned_elsewhere, monkeypatch):
    job, _, exported = pinned_elsewhere
    unused = uploads.unused

    def import_meanwhile(*arguments):
        monkeypatch.undo()
        rig.client.import_history(exported)
        return unused(*arguments)

    monkeypatch.setattr(uploads, "unused", import_meanwhile)
    assert rig.client.prune(0, expected={"trials": 0, "models": []}).trials == 0
    assert len(rig.client.job(job.id).trials()) == 4


@pytest.mark.full
@pytest.mark.parametrize("prune_is_first", [True, False])
def test_a_model_is_pruned_or_gets_its_job_and_not_both(rig, race, prune_is_first):
    model = models.upload(rig, layers=1)
    requests = [lambda: models.submit(rig, model, devices="absent"), lambda: rig.client.prune(0)]
    before = "DELETE FROM pieces" if prune_is_first else "INSERT INTO jobs"
    race(requests[prune_is_first], before, requests[not prune_is_first])
    kept = 0 if prune_is_first else 1
    assert (len(list(rig.client.jobs())), len(list(rig.client.models()))) == (kept, kept)
