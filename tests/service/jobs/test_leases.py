import shutil
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import update

from db.models import Device
from ragtune.version import VERSION
from service import reaper
from service.jobs.step import run_step
from wire import broker
from wire.messages import Assignment


def test_a_lapsed_round_goes_on_where_it_stopped_and_the_old_attempt_is_refused(rig):
    board, job = rig.board(), rig.submit(9)
    rig.work(board, stages=3)
    old = board.claim()
    reports = [board.report_on(old, order) for order in old.trials]
    for _ in range(2):
        board.call(old, "reports", json=reports[:3]).raise_for_status()
    assert board.claim() is None
    rig.lapse()
    new = board.claim()
    assert (new.round_id, new.attempt, new.trials) == (old.round_id, old.attempt + 1, old.trials[3:])
    assert board.call(old, "reports", json=reports).status_code == 409
    board.run(new)
    rig.work(board)
    assert [trial.number for trial in job.wait().trials()] == list(range(1, 10))


def test_steps_and_claims_at_once_give_one_round_to_one_board(rig):
    boards = [rig.board(f"board {number}") for number in range(6)]
    rig.submit()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: run_step(rig.service, 1), range(6)))
        assert sum(claim is not None for claim in pool.map(lambda board: board.claim(), boards)) == 1


def test_jobs_take_turns(rig):
    board = rig.board()
    first, second = rig.submit(100), rig.submit(100, lengths=[9])
    rig.work(board, stages=12)
    assert (first.refresh().trials_done, second.refresh().trials_done) == (17, 17)


def test_lost_messages_are_sent_again(rig):
    rig.board()
    rig.submit()
    rig.step()
    rig.submit(lengths=[9])
    rig.service.flush()
    if broker.is_redis(rig.service.broker_url):
        rig.service.redis.flushall()
    else:
        shutil.rmtree(rig.service.settings.folder("broker"))
    assert waiting_messages(rig) == [0, 0]
    reaper.reap(rig.service, patience=-1)
    assert waiting_messages(rig) == [1, 1]


def waiting_messages(rig):
    rig.service.flush()
    queues = ("boards-alpha-avx2", "search")
    if broker.is_redis(rig.service.broker_url):
        return [rig.service.redis.llen(broker.key_prefix(queue) + queue) for queue in queues]
    return [len(list(rig.service.settings.folder("broker").glob(f"{queue}/*.json"))) for queue in queues]


def test_a_silent_board_goes_offline_and_the_job_says_so(rig):
    rig.board()
    job = rig.submit()
    with rig.service.write() as session:
        session.execute(update(Device).values(last_seen_at=1.0))
    reaper.reap(rig.service)
    assert rig.client.devices()[0].state == "offline"
    assert job.refresh().waiting_for == "a board of class alpha-avx2 to come online"


def test_a_board_of_another_release_and_an_impossible_time_are_refused(rig):
    board = rig.board()
    refusal = rig.http.post("/v1/boards", json={**board.facts, "version": "0"}).json()["detail"]
    assert f"install ragtune {VERSION} on it" in refusal
    rig.submit()
    rig.work(board, stages=1)
    held = board.claim()
    report = {"trial_id": held.trials[1].id, "measurement": {"seconds": 0}}
    assert board.call(held, "reports", json=[report]).status_code == 422


def test_a_higher_priority_goes_first(rig):
    board = rig.board()
    plain, urgent = rig.submit(17), rig.submit(17, lengths=[9], priority=5)
    rig.work(board, stages=7)
    assert (urgent.refresh().state, urgent.priority, plain.refresh().trials_done) == ("succeeded", 5, 0)
    assert plain.waiting_for is None
    rig.work(board)
    assert plain.refresh().state == "succeeded"


def test_a_late_job_gets_its_share_of_many_boards(rig):
    boards = [rig.board(f"board {number}") for number in range(4)]
    early = rig.submit(1000)
    rig.work(*boards, stages=4)
    late = rig.submit(1000, lengths=[9])
    rig.work(*boards, stages=4)
    before = early.refresh().trials_done, late.refresh().trials_done
    rig.work(*boards, stages=6)
    assert (early.refresh().trials_done - before[0], late.refresh().trials_done - before[1]) == (48, 48)


def test_boards_and_steps_all_at_once_spend_exactly_the_budget(rig):
    boards = [rig.board(f"board {number}") for number in range(4)]
    jobs = [rig.submit(41, lengths=[length]) for length in (5, 9)]

    def work(board):
        while not all(rig.client.job(job.id).ended for job in jobs):
            rig.work(board)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, boards))
    for job in jobs:
        assert [trial.number for trial in job.wait().trials()] == list(range(1, 42))
        assert len({str(trial.schedule) for trial in job.trials()}) == 41


def test_a_board_that_goes_on_times_what_it_built_and_then_gets_other_work(rig):
    board, other = rig.board(), rig.board("two")
    rig.submit()
    rig.step()

    def go_on(held):
        reports = [board.report_on(held, order) for order in held.trials]
        return Assignment(**board.call(held, "release?go_on=true", json=reports).json())

    built = board.claim()
    timing = go_on(built)
    assert (timing.round_id, timing.stage, timing.attempt, other.claim()) == (built.round_id, "measure", 2, None)
    rig.submit(lengths=[9])
    rig.step()
    assert go_on(timing).workload != built.workload
