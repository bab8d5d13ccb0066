import itertools

from service.cli.progress import _describe


def test_a_running_jobs_times_compare_while_its_board_slows_down(rig):
    board, turns = rig.board(), itertools.count(1)
    board.relative = lambda order: 1 - next(turns) / 200
    job, shown = rig.submit(32), []
    while not job.refresh().ended:
        shown += [(result.best_seconds, result.default_seconds, _describe(job, 32)) for result in job.results]
        rig.work(board, stages=1)
        board.slowness *= 1.05
    bests, defaults, lines = zip(*shown, strict=True)
    assert list(bests) == sorted(bests, reverse=True) and len(set(bests)) > 3 and len(set(defaults)) == 1
    assert all("unconfirmed" in line for line in lines)
    assert job.results[0].confirmed and job.results[0].default_seconds > defaults[0]
