import csv
import io
import json

import model_jobs as models
import pytest
from stacks import fleet_in_full

import ragtune

LINES = {"Content-Type": "application/x-ndjson"}

pytestmark = fleet_in_full


@pytest.mark.full
def test_a_models_history_moves_without_its_weights_and_is_served_once_they_are_uploaded(rig, laptop, tmp_path):
    board, model = models.board(rig), models.upload(rig, layers=1)
    jobs = [models.tune(rig, board, model, 8), models.tune(rig, board, model, 8, precision="int8")]
    export = rig.http.get("/v1/history").content
    assert json.loads(export.splitlines()[0])["version"] == 3
    added = laptop.http.post("/v1/history", content=export, headers=LINES).json()
    assert added.get("jobs") == 2, added
    assert not any(laptop.http.post("/v1/history", content=export, headers=LINES).json().values())
    for job in jobs:
        moved = laptop.client.job(job.id)
        assert (moved.results, moved.kernels()) == (job.results, job.kernels())
    with pytest.raises(ragtune.RequestError, match="upload it"):
        laptop.client.download(job.workload_hash, tmp_path / "a.ragtune")
    models.upload(laptop, layers=1)
    path = f"/v1/workloads/{job.workload_hash}/bundle"
    assert laptop.http.get(path).raise_for_status().content == rig.http.get(path).content
    assert models.tune(laptop, models.board(laptop), model, 8).trials_done == 0

    rows = list(csv.DictReader(io.StringIO(rig.http.get("/v1/history", params={"job": job.id, "format": "csv"}).text)))
    searched = {kernel.workload_hash for kernel in job.kernels()[0].kernels if kernel.trials_done}
    assert (len(rows), {row["workload_hash"] for row in rows}) == (8, searched)
    refusal = laptop.http.post("/v1/history", content=export.replace(b'"kernel":1,', b'"kernel":7,'), headers=LINES)
    assert refusal.status_code == 422 and "do not match its workload's kernels" in refusal.text


def test_pruning_keeps_a_served_model_and_its_kernels_and_drops_an_unused_upload(rig):
    board, model, unused = models.board(rig), models.upload(rig, layers=1), models.upload(rig, layers=1, seed=1)
    job = models.tune(rig, board, model, 12)
    path = f"/v1/workloads/{job.workload_hash}/bundle"
    bundle = rig.http.get(path).content
    foreseen, pruned = (
        rig.http.post("/v1/history/prune", json={"older_than_days": 0, "dry_run": dry}).json() for dry in (True, False)
    )
    assert foreseen == pruned and pruned["models"] == 1 and pruned["trials"] >= 12
    assert rig.http.get(f"/v1/models/{unused.digest}").status_code == 404
    assert rig.http.get(path).content == bundle and job.kernels()[0].kernels[0].seconds
    again = models.tune(rig, board, model, 12)
    assert (again.trials_done, again.results[0].schedule) == (0, job.results[0].schedule)
