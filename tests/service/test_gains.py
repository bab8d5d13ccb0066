"""What a board found of a winner's gains reaches the job, the best, and another service."""

import json

GAINS = {
    "baselines": {"padded": 0.03, "onnxruntime": 0.02},
    "peak_share": 0.5,
    "not_measured": {"pytorch": "it is not installed"},
}
NONE = {"baselines": {}, "peak_share": None, "not_measured": {}}


def gains(found):
    return {name: found[name] for name in GAINS}


def test_gains_are_reported_served_and_moved(rig, laptop):
    board = laptop.board()
    board.gains = GAINS
    job = laptop.tune(board, 3, compare=True)
    assert job.compare and gains(job.results[0]) == gains(laptop.client.best(job.workload_hash)) == GAINS
    assert gains(laptop.client.best(laptop.workload([7]))) == NONE

    export = laptop.http.get("/v1/history").text
    assert json.loads(export.splitlines()[0])["version"] == 3
    rig.http.post("/v1/history", content=export, headers={"Content-Type": "application/x-ndjson"}).raise_for_status()
    assert rig.client.job(job.id) == job and gains(rig.client.best(job.workload_hash)) == GAINS


def test_a_final_round_tells_its_board_what_decides_the_winner(rig):
    board = rig.board()
    stored = rig.tune(board, 8).results[0].schedule
    rig.submit(0, compare=True)
    rig.work(board, stages=2)
    rig.step()
    final = board.claim()
    assert final.final and (final.gains.compare, final.gains.stored) == (True, stored)
    assert [order.schedule for order in final.trials if order.rival] == [stored]
