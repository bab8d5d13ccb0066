"""What the replays show: a table, the goals, and a plot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.replay import contest
from benchmarks.replay.recording import Recording
from service.jobs.planning import FINALISTS
from tuner.costmodel.ranker import Ranker
from tuner.trial import Trial, fastest

CLOSE = 0.03
_STYLES = {
    "transfer": ("model, with transfer", "#0072b2", "-"),
    "cold": ("model, cold", "#009e73", "-"),
    "tpe": ("Optuna's TPE", "#e69f00", "--"),
    "random": ("random", "#777777", "--"),
}


@dataclass(frozen=True)
class Standing:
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


def standing_of(recording: Recording, ranker: Ranker, seeds: int) -> Standing:
    def regrets(run: Sequence[Trial]) -> np.ndarray:
        return contest.regrets(recording, [trial.schedule for trial in run])

    runs = {
        "transfer": contest.model_runs(recording, ranker, seeds),
        "cold": contest.model_runs(recording, None, seeds),
        "tpe": contest.tpe_runs(recording, seeds),
        "random": contest.random_runs(recording, seeds),
    }
    finals = [[run[0].schedule, *fastest(run[:32], FINALISTS)] for run in runs["transfer"]]
    stopped = contest.stopped(recording, ranker, runs["transfer"])
    return Standing(
        recording.name,
        {name: np.array(list(map(regrets, each))) for name, each in runs.items()},
        float(np.median([contest.regrets(recording, each)[-1] for each in finals])),
        (float(np.median(list(map(len, stopped)))), float(np.median([regrets(run)[-1] for run in stopped]))),
    )


def lines_of(standings: Sequence[Standing]) -> Iterator[str]:
    yield (
        "| Workload | Default | Transfer, 32 | Its finalists | Random, 32 | Cold, 64 | TPE, 64 | Random, 64 "
        "| Trials to 3%: transfer | cold | random |"
    )
    yield "|---|" + "--:|" * 10
    regrets = np.array(
        [
            [s.at("random", 1), s.at("transfer", 32), s.served, s.at("random", 32)]
            + [s.at(name, 64) for name in ("cold", "tpe", "random")]
            for s in standings
        ]
    )
    for standing, row in zip(standings, regrets, strict=True):
        needed = [standing.needs(name) for name in ("transfer", "cold", "random")]
        counts = [f"{count:.0f}" if np.isfinite(count) else f"over {contest.TRIALS}" for count in needed]
        yield f"| `{standing.name}` | {' | '.join([*(f'{each:.1%}' for each in row), *counts])} |"
    yield f"| Mean | {' | '.join(f'{each:.1%}' for each in regrets.mean(axis=0))} | | | |\n"
    yield f"Within 3% in 32 trials, with transfer: {sum(s.at('transfer', 32) <= CLOSE for s in standings)}"
    hard = [s for s in standings if s.at("random", 1) > CLOSE]
    sooner = sum(3 * s.needs("transfer") <= s.needs("random") for s in hard)
    yield f"In a third of random's trials: {sooner} of the {len(hard)} where the default is not within 3% already"
    for name, rival in (("cold", "random"), ("cold", "tpe"), ("tpe", "random")):
        leads = np.sign([s.at(rival, 64) - s.at(name, 64) for s in standings]).tolist()
        won, tied, lost = map(leads.count, (1, 0, -1))
        yield f"At 64 trials, {name} against {rival}: {won} won, {tied} tied, {lost} lost"
    trials, regret = np.mean([s.stopped for s in standings], axis=0)
    whole = np.mean([s.at("transfer", 64) for s in standings])
    yield f"With leave to stop: {trials:.0f} trials and {regret:.1%} on average, against {whole:.1%} after 64"


def plot(standings: Sequence[Standing], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 7.2), layout="constrained")
    trials = np.arange(1, contest.TRIALS + 1)
    for axes, standing in zip(figure.subplots(3, 4, sharex=True).flat, standings, strict=False):
        for name, (label, colour, dashes) in _STYLES.items():
            low, middle, high = 100 * np.percentile(standing.regrets[name][:, : len(trials)], (25, 50, 75), axis=0)
            axes.plot(trials, middle, dashes, color=colour, label=label, drawstyle="steps-post")
            axes.fill_between(trials, low, high, color=colour, alpha=0.12, step="post", linewidth=0)
        axes.axhline(100 * CLOSE, color="black", linewidth=0.6, linestyle=":", label="3%")
        axes.set(title=standing.name, xticks=(1, 16, 32, 48, 64))
        axes.set_ylim(bottom=-0.03 * axes.get_ylim()[1])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel("trials (the first is the default schedule); median and quartiles over seeds", fontsize=11)
    figure.supylabel("time over the best recorded schedule's, %", fontsize=11)
    figure.savefig(path, dpi=100)
