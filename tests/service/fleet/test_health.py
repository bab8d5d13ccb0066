import pytest
from sqlalchemy import update
from stacks import fleet_in_full

from db.models import Device, Round
from service import reaper

pytestmark = fleet_in_full


def states(rig):
    return {board.name: board.state for board in rig.client.devices()}


def test_a_drained_board_finishes_its_stage_and_gets_no_other_until_resumed(rig):
    board, job = rig.board("rack/1 .."), rig.submit()
    rig.step()
    held = board.claim()
    assert rig.client.drain("rack/1 ..").state == "draining"
    board.run(held)
    board = rig.board("rack/1 ..")  # A restart does not end a drain.
    assert (board.claim(), states(rig)) == (None, {"rack/1 ..": "drained"})
    assert job.refresh().waiting_for == "a board of class alpha-avx2 to be in service (rack/1 .. is drained)"
    assert rig.client.resume("rack/1 ..").state == "online"
    rig.work(board)
    assert job.refresh().state == "succeeded"


def test_a_heartbeat_carries_the_load_and_tells_of_waiting_work(rig):
    named, other = rig.board(), rig.board("two")
    rig.submit(devices="one")
    rig.step()
    pulses = [board.http.post(f"{board.path}/heartbeat", headers={"Ragtune-Load": "0.5"}) for board in (named, other)]
    assert ([pulse.json()["work"] for pulse in pulses], rig.client.devices()[0].load) == ([True, False], 0.5)


def test_a_board_that_keeps_failing_is_quarantined_for_a_while_and_fails_no_job(rig):
    good, bad = rig.board(), rig.board("bad")
    jobs = [rig.submit(1, lengths=[length]) for length in range(1, 7)]
    rig.step()
    failure = {"status": "build_error", "detail": "no C compiler\0"}
    for turn in range(5):
        held = bad.claim()
        if turn % 2:
            bad.call(held, "refuse", json={"reason": "the disk is full", "bad_input": False}).raise_for_status()
        else:
            bad.call(held, "release", json=[{"trial_id": held.trials[0].id, "failure": failure}]).raise_for_status()
    assert (bad.claim(), states(rig)["bad"]) == (None, "quarantined")
    assert "failed 5 rounds in a row; the last: on bad, build_error: no C compiler" in rig.client.devices()[1].reason
    rig.work(good, bad)
    assert {job.refresh().state for job in jobs} == {"succeeded"}
    reaper.reap(rig.service)
    assert states(rig)["bad"] == "quarantined"
    with rig.service.write() as session:
        session.execute(update(Device).values(held_at=1.0))
    reaper.reap(rig.service)
    assert states(rig)["bad"] == "online"


def test_a_board_gets_back_a_round_that_it_failed_once_no_other_is_left(rig):
    board, _, job = rig.board(), rig.board("two"), rig.submit(1)
    rig.step()
    board.call(board.claim(), "refuse", json={"reason": "the disk is full", "bad_input": False})
    assert board.claim() is None
    rig.client.drain("two")
    reaper.reap(rig.service, patience=-1)
    board.call(board.claim(), "refuse", json={"reason": "the disk is full", "bad_input": False})
    assert (job.refresh().state, job.error) == ("failed", "the disk is full")


def test_a_board_whose_control_drifts_is_quarantined_while_another_can_stand_in(rig):
    hot = rig.board("hot")
    rig.submit(200)
    rig.work(hot, stages=8)
    hot.slowness = 1.2
    rig.work(hot, stages=6)
    hot.slowness = 1.5
    rig.work(hot, stages=6)
    assert states(rig) == {"hot": "online"}
    drifts = [timing["drift"] for timing in rig.http.get("/v1/devices/hot/controls").json()["items"]]
    assert [drift and round(drift, 2) for drift in drifts] == [0.5] * 3 + [0.2] * 3 + [None] * 3
    rig.board("cool")
    rig.work(hot, stages=2)
    reaper.reap(rig.service)
    assert (states(rig)["hot"], hot.claim()) == ("quarantined", None)
    assert "50% slower" in rig.client.devices()[0].reason
    rig.client.drain("cool")
    reaper.reap(rig.service)
    assert states(rig)["hot"] == "online"


def test_resuming_accepts_a_boards_new_speed(rig):
    hot, _ = rig.board("hot"), rig.board("cool")
    rig.submit(200)
    rig.work(hot, stages=8)
    hot.slowness = 2
    rig.work(hot, stages=6)
    assert states(rig)["hot"] == "quarantined"
    rig.client.resume("hot")
    rig.work(hot, stages=12)
    assert (states(rig)["hot"], round(rig.client.devices()[0].control_drift, 6)) == ("online", 0)


def die_three_times(rig, board):
    rig.step()
    for _ in range(3):
        assert board.claim()
        rig.lapse()


def test_a_round_that_kills_its_worker_three_times_is_set_aside(rig):
    board, job = rig.board(), rig.submit(17)
    rig.work(board, stages=3)
    die_three_times(rig, board)
    rig.work(board)
    assert [trial.status for trial in job.wait().trials()] == ["ok"] + ["crash"] * 8 + ["ok"] * 8
    assert "was set aside" in job.trials()[1].detail
    assert states(rig) == {"one": "online"}


def test_a_job_whose_every_round_kills_its_worker_fails_and_keeps_its_best(rig):
    board, job = rig.board(), rig.submit(1000)
    rig.work(board, stages=4)
    for _ in range(3):
        die_three_times(rig, board)
    assert (job.refresh().state, "set aside" in job.error, states(rig)) == ("failed", True, {"one": "online"})
    assert rig.client.best(job.workload_hash).schedule == job.results[0].schedule
    opening = rig.submit(lengths=[9])
    die_three_times(rig, board)
    assert opening.refresh().state == "failed"


def test_leases_are_not_judged_just_after_the_service_was_away(rig):
    board = rig.board()
    rig.submit()
    rig.step()
    held = board.claim()
    with rig.service.write() as session:
        session.execute(update(Round).values(lease_expires_at=1.0))
    reaper.reap(rig.service, judge=False)
    assert board.call(held, "reports").status_code == 200


@pytest.mark.parametrize(("hold", "shown"), [("drained", "drained"), ("failing", "quarantined")])
def test_a_held_board_that_dies_is_offline_and_keeps_its_hold(rig, hold, shown):
    board = rig.board()
    with rig.service.write() as session:
        session.execute(update(Device).values(hold=hold, held_at=1e11, last_seen_at=1.0))
    rig.lapse()
    assert [(one.state, one.hold) for one in rig.client.devices()] == [("offline", shown)]
    assert f"one is {shown} and offline" in rig.submit(devices="one").waiting_for
    assert board.claim() is None and rig.client.devices()[0].state == shown
    other = "quarantined" if shown == "drained" else "drained"
    answers = [rig.http.post("/v1/devices/one/resume", params={"expected_hold": one}) for one in (other, shown)]
    assert [answer.status_code for answer in answers] == [409, 200]
