import pytest
from sqlalchemy import update
from stacks import fleet_in_full

import ragtune
from db.models import Best

pytestmark = fleet_in_full


def test_best_says_how_well_it_matches(rig, tmp_path):
    board, untuned = rig.board(), rig.workload([300, 500])
    default = rig.client.best(untuned)
    assert (default.match, default.seconds) == ("default", None)
    with pytest.raises(ragtune.RequestError, match="nothing is built"):
        rig.client.download(untuned, tmp_path / "a.ragtune")

    long, short = rig.tune(board, lengths=[200, 600]), rig.tune(board, lengths=[3, 5])
    assert long.trials()[0].schedule == default.schedule
    near = rig.client.best(untuned)
    assert (near.match, near.tuned_workload_hash, near.seconds) == ("nearest", long.workload_hash, None)
    assert rig.client.download(untuned, tmp_path / "a.ragtune").exists()
    assert rig.client.best(short.workload_hash, threads=1).match == "exact"
    assert rig.client.best(short.workload_hash, threads=2).match == "nearest"

    with rig.service.write() as session:
        session.execute(update(Best).values(generator_version=-1))
    assert rig.client.best(short.workload_hash).match == "stale"


def test_the_nearest_follows_each_new_or_withdrawn_best(rig):
    board, untuned = rig.board(), rig.workload([300, 500])
    far = rig.tune(board, 0, lengths=[3, 5])
    assert rig.client.best(untuned).job_id == far.id
    near = rig.tune(board, 0, lengths=[200, 600])
    rig.tune(board, 0, lengths=[20, 60])
    assert rig.client.best(untuned).job_id == near.id
    with rig.service.write() as session:
        session.execute(update(Best).where(Best.workload_hash != far.workload_hash).values(withdrawn=True))
    assert rig.client.best(untuned).job_id == far.id


def test_another_operator_is_never_nearest(rig):
    rig.tune(rig.board())
    other = rig.workload()
    assert rig.client.best({**other, "operator": {**other["operator"], "bias": True}}).match == "default"


def test_unknown_names_are_not_found(rig):
    job = rig.tune(rig.board())
    with pytest.raises(ragtune.RequestError, match="no workload"):
        rig.client.best("0" * 64)
    with pytest.raises(ragtune.RequestError, match="the classes are alpha-avx2"):
        rig.client.best(job.workload_hash, device="gamma")


@pytest.mark.parametrize("route", ["best", "bundle"])
def test_the_etag_holds_until_the_best_changes(rig, route):
    board = rig.board()
    path = f"/v1/workloads/{rig.tune(board, 0).workload_hash}/{route}"
    held = {"If-None-Match": rig.http.get(path).headers["ETag"]}
    assert rig.http.get(path, headers=held).status_code == 304
    rig.tune(board, 12)
    assert rig.http.get(path, headers=held).status_code == 200
