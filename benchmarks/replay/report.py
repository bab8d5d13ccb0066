"""What the replays show: a table, a summary, and a plot."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.replay import runs
from benchmarks.replay.recording import Recording
from service.jobs.planning import FINALISTS
from tuner.costmodel.ranker import Ranker
from tuner.trial import Trial, fastest

CLOSE = 0.03
_PLOTS_A_ROW = 5
_STYLES = {
    "transfer": ("model, with transfer", "#0072b2", "-"),
    "cold": ("model, cold", "#009e73", "-"),
    "tpe": ("Optuna's TPE", "#e69f00", "--"),
    "random": ("random", "#777777", "--"),
}


@dataclass(frozen=True)
class Result:
    name: str
    regrets: dict[str, np.ndarray]
    """By strategy, seed and trial. Only `random` runs on to the recording's end."""
    served: float
    """The median regret of the best finalist after 32 trials with transfer. Finalists are chosen by noisy times."""
    stopped: tuple[float, float]
    """With transfer and leave to stop: the median count of trials, and the median regret."""

    def at(self, strategy: str, trials: int) -> float:
        return float(np.median(self.regrets[strategy][:, trials - 1]))

    def needs(self, strategy: str) -> float:
        """The median count of trials to come close to the best. It is infinite if most runs never do."""
        close = self.regrets[strategy] <= CLOSE
        return float(np.median(np.where(close.any(axis=1), close.argmax(axis=1) + 1, np.inf)))


def result_of(recording: Recording, ranker: Ranker, seeds: int) -> Result:
    def regrets(run: Sequence[Trial]) -> np.ndarray:
        return runs.regrets(recording, [trial.schedule for trial in run])

    histories = {
        "transfer": runs.model_runs(recording, ranker, seeds),
        "cold": runs.model_runs(recording, None, seeds),
        "tpe": runs.tpe_runs(recording, seeds),
        "random": runs.random_runs(recording, seeds),
    }
    finals = [[run[0].schedule, *fastest(run[:32], FINALISTS)] for run in histories["transfer"]]
    stopped = runs.stopped(recording, ranker, histories["transfer"])
    return Result(
        recording.name,
        {name: np.array(list(map(regrets, each))) for name, each in histories.items()},
        float(np.median([runs.regrets(recording, each)[-1] for each in finals])),
        (float(np.median(list(map(len, stopped)))), float(np.median([regrets(run)[-1] for run in stopped]))),
    )


def lines_of(results: Sequence[Result]) -> Iterator[str]:
    yield (
        "| Workload | Default | Transfer, 32 | Its finalists | Random, 32 | Cold, 64 | TPE, 64 | Random, 64 "
        "| Trials to 3%: transfer | cold | random |"
    )
    yield "|---|" + "--:|" * 10
    regrets = np.array(
        [
            [r.at("random", 1), r.at("transfer", 32), r.served, r.at("random", 32)]
            + [r.at(name, 64) for name in ("cold", "tpe", "random")]
            for r in results
        ]
    )
    for result, row in zip(results, regrets, strict=True):
        needed = [result.needs(name) for name in ("transfer", "cold", "random")]
        counts = [f"{count:.0f}" if np.isfinite(count) else f"over {runs.TRIALS}" for count in needed]
        yield f"| `{result.name}` | {' | '.join([*(f'{each:.1%}' for each in row), *counts])} |"
    yield f"| Mean | {' | '.join(f'{each:.1%}' for each in regrets.mean(axis=0))} | | | |\n"
    yield f"Within 3% in 32 trials, with transfer: {sum(r.at('transfer', 32) <= CLOSE for r in results)}"
    hard = [r for r in results if r.at("random", 1) > CLOSE]
    sooner = sum(3 * r.needs("transfer") <= r.needs("random") for r in hard)
    yield f"In a third of random's trials: {sooner} of the {len(hard)} where the default is not within 3% already"
    for name, rival in (("cold", "random"), ("cold", "tpe"), ("tpe", "random")):
        leads = np.sign([r.at(rival, 64) - r.at(name, 64) for r in results]).tolist()
        won, tied, lost = map(leads.count, (1, 0, -1))
        yield f"At 64 trials, {name} against {rival}: {won} won, {tied} tied, {lost} lost"
    trials, regret = np.mean([r.stopped for r in results], axis=0)
    whole = np.mean([r.at("transfer", 64) for r in results])
    yield f"With leave to stop: {trials:.0f} trials and {regret:.1%} on average, against {whole:.1%} after 64"


def plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = math.ceil(len(results) / _PLOTS_A_ROW)
    figure = Figure(figsize=(11, 2.2 * rows), layout="constrained")
    trials = np.arange(1, runs.TRIALS + 1)
    for axes, result in zip(figure.subplots(rows, _PLOTS_A_ROW, sharex=True).flat, results, strict=False):
        for name, (label, colour, dashes) in _STYLES.items():
            low, middle, high = 100 * np.percentile(result.regrets[name][:, : len(trials)], (25, 50, 75), axis=0)
            axes.plot(trials, middle, dashes, color=colour, label=label, drawstyle="steps-post")
            axes.fill_between(trials, low, high, color=colour, alpha=0.12, step="post", linewidth=0)
        axes.axhline(100 * CLOSE, color="black", linewidth=0.6, linestyle=":", label="3%")
        axes.set(title=result.name, xticks=(1, 16, 32, 48, 64))
        axes.set_ylim(bottom=-0.03 * axes.get_ylim()[1])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel("trials (the first is the default schedule); median and quartiles over seeds", fontsize=11)
    figure.supylabel("time over the best recorded schedule's, %", fontsize=11)
    figure.savefig(path, dpi=100)
