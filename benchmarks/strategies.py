"""The `model` strategy against `random`: the best schedule that each has found after so many trials.

Each search starts cold. Their picks are then timed again together, on held-out batches.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.cases import CASES
from ragtune.runtime.target import host_target
from tuner.backends import get_backend
from tuner.search import STRATEGIES, features_of, get_strategy
from tuner.space import Schedule
from tuner.trial import Failure, Measurement, Outcome, Trial, fastest
from workers.measuring import Measurer, Task

_ROUND = 8


class Board:
    """Measures each schedule once, however many searches ask for it."""

    def __init__(self, measurer: Measurer, task: Task) -> None:
        self._measurer, self._task = measurer, task
        self._space = get_backend("cpu").space(task.workload.operator, task.target, task.threads)
        self._features = features_of(task.workload, task.target, task.threads)
        self._bundles: dict[Schedule, bytes] = {}
        self._outcomes: dict[Schedule, Outcome] = {}

    def search(self, strategy: str, seed: int, trials: int) -> list[Trial]:
        history: list[Trial] = []
        proposer = get_strategy(strategy, self._features, seed)
        while proposals := proposer.propose(self._space, history, min(_ROUND, trials - len(history))):
            history += [Trial(each.schedule, self._outcome(each.schedule)) for each in proposals]
        return history

    def speedups(self, schedules: Sequence[Schedule]) -> list[float]:
        """Over the default schedule."""
        bundles = [self._bundles[schedule] for schedule in schedules]
        _, outcomes = self._measurer.retime(self._task, bundles, self._bundles[self._space.default])
        if failures := [outcome for outcome in outcomes if not isinstance(outcome, Measurement)]:
            raise click.ClickException(f"a pick failed when it was timed again: {failures[0].detail}")
        return [1 / outcome.relative for outcome in outcomes]

    def _outcome(self, schedule: Schedule) -> Outcome:
        if schedule not in self._outcomes:
            built = self._measurer.build(self._task, schedule)
            if isinstance(built, Failure):
                self._outcomes[schedule] = built
            else:
                self._bundles[schedule] = built.bundle
                control = self._bundles[self._space.default]
                self._outcomes[schedule] = self._measurer.measure(self._task, built.bundle, control)
        return self._outcomes[schedule]


@click.command(help=__doc__)
@click.argument("lengths", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--case", type=click.Choice(list(CASES)), default="attention", show_default=True)
@click.option("--trials", type=click.IntRange(min=4), default=64, show_default=True)
@click.option("--seeds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--threads", type=click.IntRange(min=1), default=1, show_default=True)
def main(lengths: Path, case: str, trials: int, seeds: int, threads: int) -> None:
    budgets = [trials // 4, trials // 2, trials]
    with Measurer() as measurer:
        board = Board(measurer, Task(CASES[case].workload(lengths), host_target(), threads))
        runs = {name: [board.search(name, seed, trials) for seed in range(seeds)] for name in STRATEGIES}
        picks = {(name, n): [fastest(run[:n], 1)[0] for run in runs[name]] for name in runs for n in budgets}
        different = list(dict.fromkeys(pick for each in picks.values() for pick in each))
        speedup = dict(zip(different, board.speedups(different), strict=True))
    click.echo(f"Speed-up over the default schedule for {case}: median (lowest–highest) of {seeds} seeds\n")
    click.echo(f"| Strategy | {' | '.join(f'{n} trials' for n in budgets)} | Failed trials |")
    click.echo("|---|--:|--:|--:|--:|")
    for name in runs:
        found = [[speedup[pick] for pick in picks[name, n]] for n in budgets]
        columns = [f"{statistics.median(each):.3f} ({min(each):.3f}–{max(each):.3f})" for each in found]
        failed = sum(isinstance(trial.outcome, Failure) for run in runs[name] for trial in run)
        click.echo(f"| {name} | {' | '.join(columns)} | {failed} |")


if __name__ == "__main__":
    main()
