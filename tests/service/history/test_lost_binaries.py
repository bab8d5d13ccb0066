"""A database that has lost a binary says so, and can be mended."""

import sqlite3
from contextlib import closing

import model_jobs as models
import pytest


@pytest.fixture
def stack_urls():
    """SQLite's own shell checks no foreign keys, which is how a binary gets lost."""
    return {}


def lose(rig, which="SELECT digest FROM blobs"):
    with closing(sqlite3.connect(rig.service.database.engine.url.database)) as database, database:
        database.execute(f"DELETE FROM blobs WHERE digest IN ({which})")


@pytest.mark.parametrize("mend", ["tune", "import"])
def test_an_operators_binary(rig, mend):
    board = rig.board()
    job = rig.tune(board, 8)
    paths = [f"/v1/workloads/{job.workload_hash}/bundle", f"/v1/jobs/{job.id}/bundle", "/v1/history"]
    bundle, _, history = (rig.http.get(path).content for path in paths)
    lose(rig)
    for path in paths:
        answer = rig.http.get(path)
        assert answer.status_code == 410 and "is missing from the database" in answer.json()["detail"]
    for path in (f"workloads/{job.workload_hash}", f"jobs/{job.id}"):
        rig.http.get(f"/v1/dashboard/{path}").raise_for_status()
    if mend == "tune":
        assert rig.tune(board, 2, seed=1).state == "succeeded"
        rig.http.get(paths[0]).raise_for_status()
    else:
        rig.http.post("/v1/history", content=history, headers={"Content-Type": "application/x-ndjson"})
        assert rig.http.get(paths[0]).content == bundle


def test_a_models_weights_and_kernels(rig):
    board = models.board(rig)
    path = f"/v1/workloads/{models.tune(rig, board, models.upload(rig), 4).workload_hash}/bundle"
    lose(rig)
    assert rig.http.get(path).status_code == 410
    job = models.tune(rig, board, models.upload(rig), 4)
    assert (job.state, job.error) == ("succeeded", None)
    rig.http.get(path).raise_for_status()
