import model_jobs as models
from sqlalchemy import func, select, update
from stacks import fleet_in_full

from db.models import Blob, Job

pytestmark = fleet_in_full


def prune(rig, days=0, **request):
    return rig.http.post("/v1/history/prune", json={"older_than_days": days, **request}).raise_for_status().json()


def binaries(rig):
    with rig.service.read() as session:
        return session.scalar(select(func.count()).select_from(Blob))


def test_pruning_leaves_every_best_and_result_whole(rig):
    board = rig.board()
    old, recent = rig.tune(board, 16), rig.tune(board, 6, lengths=[9], seed=3)
    path = f"/v1/workloads/{old.workload_hash}"
    first = rig.http.get(f"{path}/bundle").content
    slowest = max(old.trials(), key=lambda trial: trial.seconds)
    rig.http.post(f"{path}/promote", json={"trial": slowest.id}).raise_for_status()
    promoted, before = rig.http.get(f"{path}/bundle").content, binaries(rig)
    with rig.service.write() as session:
        session.execute(update(Job).where(Job.id == old.id).values(finished_at=Job.finished_at - 10 * 86_400))
    old.refresh()

    assert prune(rig, 11)["trials"] == 0
    foreseen = prune(rig, 9, dry_run=True)
    assert (len(old.trials()), binaries(rig)) == (16, before)
    assert prune(rig, 9) == foreseen
    assert foreseen["binaries"] == before - binaries(rig) > 10
    assert ([trial.id for trial in old.trials()], len(recent.trials())) == ([slowest.id], 6)
    assert prune(rig, 9)["trials"] == 0

    assert rig.client.job(old.id) == old and list(old.events())[-1].event == "state"
    assert rig.http.get(f"{path}/bundle").content == promoted
    rig.http.post(f"{path}/rollback").raise_for_status()
    assert rig.http.get(f"{path}/bundle").content == rig.http.get(f"/v1/jobs/{old.id}/bundle").content == first
    assert rig.tune(board, 4).state == "succeeded"


def test_trials_can_outlive_their_binaries(rig):
    board = rig.board()
    job = rig.tune(board, 12)
    trials = job.trials()
    pruned = prune(rig, keep_trials=True)
    assert (pruned["trials"], pruned["binaries"], job.trials()) == (0, 10, trials)
    slowest = max(trials[1:], key=lambda trial: trial.seconds)
    refusal = rig.http.post(f"/v1/workloads/{job.workload_hash}/promote", json={"trial": slowest.id})
    assert "binary was pruned" in refusal.json()["detail"]
    assert rig.tune(board, 2).state == "succeeded"


def test_an_operator_that_is_being_tuned_is_left_alone(rig):
    board = rig.board()
    job, running = rig.tune(board, 8), rig.submit(8, lengths=[77])
    rig.work(board, stages=3)
    assert prune(rig) == {"trials": 0, "binaries": 0, "bytes": 0, "models": 0, "jobs_in_use": 1}
    rig.work(board)
    assert (running.refresh().state, len(job.trials())) == ("succeeded", 8)


def test_a_prune_names_its_models_and_deletes_no_more_than_was_shown(rig):
    job, _, first = rig.tune(rig.board(), 4), rig.submit(devices="absent"), models.upload(rig, "first")
    shown = prune(rig, dry_run=True, details=True)
    assert (shown["deleted_models"], shown["skipped_jobs"]) == ([{"digest": first.digest, "name": "first"}], [job.id])
    second = models.upload(rig, "second", layers=1)
    request = {"older_than_days": 0, "expected": {"trials": shown["trials"], "models": [first.digest]}}
    refusal = rig.http.post("/v1/history/prune", json=request)
    assert refusal.status_code == 409 and "the model second" in refusal.json()["detail"]
    assert prune(rig, expected={"trials": 0, "models": [first.digest, second.digest]})["models"] == 2
