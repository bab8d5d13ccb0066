from service.jobs import waiting


def test_a_job_tells_what_holds_up_its_board(rig):
    board, job = rig.board(), rig.submit()
    rig.step()
    held = board.claim()
    board.call(held, "reports", params={"waiting_for": "a free core"}).raise_for_status()
    assert job.refresh().waiting_for == "one to get a free core"
    board.call(held, "reports").raise_for_status()
    assert job.refresh().waiting_for is None


def test_a_job_tells_of_a_search_that_does_not_answer(rig, monkeypatch):
    rig.board()
    job = rig.submit()
    assert job.waiting_for is None
    monkeypatch.setattr(waiting, "SLOW_STEP_SECONDS", -1)
    assert "a search process" in job.refresh().waiting_for
    rig.step()
    assert job.refresh().waiting_for is None


def test_a_board_that_fails_midway_leaves_its_best_served(rig):
    board, job = rig.board(), rig.submit(20)
    rig.work(board, stages=4)
    rig.step()
    board.call(board.claim(), "refuse", json={"reason": "its disk is full", "bad_input": False}).raise_for_status()
    assert (job.refresh().state, job.error) == ("failed", "its disk is full")
    assert rig.client.best(job.workload_hash).match == "exact"
