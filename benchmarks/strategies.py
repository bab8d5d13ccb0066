"""The strategies, live and over the whole space, on workloads that are in no recording.

Their picks are then timed again together, on held-out batches.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import click

from benchmarks.jobs import arguments_of, calls_of, time_together
from benchmarks.rounds import run_rounds
from ragtune import Workload
from ragtune.runtime.target import host_target
from service.jobs.planning import FINALISTS
from tuner.backends import get_backend
from tuner.costmodel.ranker import prior
from tuner.search import features_of, get_strategy
from tuner.space import Schedule
from tuner.trial import Failure, Outcome, Trial, fastest
from workers.measuring import Measurer, Task

STRATEGIES = ("transfer", "cold", "random")


def _workload(operator: dict[str, object], batch_size: int, median: int) -> Workload:
    distribution = {"name": "lognormal", "median": median, "sigma": 0.5, "max": 8 * median}
    return Workload.parse({"operator": operator, "shapes": {"batch_size": batch_size, "distribution": distribution}})


_CONVOLUTION = {
    "kind": "expression",
    "dims": {"i": "offsets", "w": 4, "d": 200},
    "inputs": {"x": ["i", "d"], "f": ["w", "d"]},
    "compute": ["y[i,d] = sum(w, x[i - w,d] * f[w,d])", "out[b,d] = max(i, y[i,d])"],
}
UNRECORDED = {
    "linear": _workload({"kind": "linear", "in_features": 1100, "out_features": 72, "activation": "silu"}, 24, 20),
    "attention": _workload({"kind": "attention", "heads": 12, "head_dim": 26}, 16, 30),
    "convolution": _workload(_CONVOLUTION, 32, 60),
}


class Board:
    """Measures each schedule once, however many searches ask for it."""

    def __init__(self, measurer: Measurer, task: Task) -> None:
        self._measurer, self._task = measurer, task
        self._space = get_backend("cpu").space(task.workload.operator, task.target, task.threads)
        self._features = features_of(task.workload, task.target, task.threads)
        self.bundles: dict[Schedule, bytes] = {}
        self.outcomes: dict[Schedule, Outcome] = {}

    def search(self, name: str, seed: int, trials: int) -> list[Trial]:
        ranker = prior("cpu") if name == "transfer" else None
        strategy = get_strategy("random" if name == "random" else "model", self._features, seed, ranker=ranker)
        return run_rounds(strategy, self._space, self._outcome, trials)

    def speedups(self, runs: Sequence[Sequence[Trial]], seconds: float) -> list[float]:
        """Over the default schedule. As in a job, a run's pick is the winner of a final among its fastest few."""
        workload, default = self._task.workload, self._space.default
        size = next(iter(workload.batch_sizes()))

        def timed(schedules: Sequence[Schedule], seed: int) -> dict[Schedule, float]:
            different = list(dict.fromkeys([default, *schedules]))
            batches = arguments_of(workload, workload.draw(size, 4, seed, held_out=True))
            results = time_together([calls_of(self.bundles[each], batches) for each in different], seconds / 2)
            return {schedule: result.relative for schedule, result in zip(different, results, strict=True)}

        finalists = [[default, *fastest(run, FINALISTS)] for run in runs]
        final = timed([schedule for each in finalists for schedule in each], 1)
        picks = [min(each, key=final.__getitem__) for each in finalists]
        again = timed(picks, 2)
        return [1 / again[pick] for pick in picks]

    def _outcome(self, schedule: Schedule) -> Outcome:
        if schedule not in self.outcomes:
            built = self._measurer.build(self._task, schedule)
            if isinstance(built, Failure):
                self.outcomes[schedule] = built
            else:
                self.bundles[schedule] = built.bundle
                control = self.bundles[self._space.default]
                self.outcomes[schedule] = self._measurer.measure(self._task, built.bundle, control)
        return self.outcomes[schedule]


def row_of(case: str, board: Board, trials: int, seeds: int) -> str:
    speedups = board.speedups([board.search(name, seed, trials) for name in STRATEGIES for seed in range(seeds)], 8.0)
    found = [speedups[start : start + seeds] for start in range(0, len(speedups), seeds)]
    cells = [f"{statistics.median(each):.3f} ({min(each):.3f}–{max(each):.3f})" for each in found]
    return f"| {case} | {' | '.join(cells)} |"


@click.command(help=__doc__)
@click.option("--case", "cases", type=click.Choice(list(UNRECORDED)), multiple=True, default=list(UNRECORDED))
@click.option("--trials", type=click.IntRange(min=4), default=32, show_default=True)
@click.option("--seeds", type=click.IntRange(min=1), default=3, show_default=True)
def main(cases: Sequence[str], trials: int, seeds: int) -> None:
    click.echo(f"Speed-up over the default schedule after {trials} trials: median (lowest–highest) of {seeds} seeds\n")
    click.echo(f"| Workload | {' | '.join(STRATEGIES)} |\n|---|--:|--:|--:|")
    with Measurer() as measurer:
        for case in cases:
            click.echo(row_of(case, Board(measurer, Task(UNRECORDED[case], host_target())), trials, seeds))


if __name__ == "__main__":
    main()
