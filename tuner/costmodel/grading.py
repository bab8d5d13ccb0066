"""How well a model ranks a workload's trials, and whether one model does so better than another."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tuner.costmodel import Examples, Floats
from tuner.costmodel.ranker import Ranker

_CLEAR_GAIN = 0.01
_REGRET_SLACK = 0.005


@dataclass(frozen=True)
class Grade:
    """A regret is the share by which a choice takes longer than the fastest trial. It stops at 1, as for a failure."""

    workload: str
    label: str
    trials: int
    rank_correlation: float
    """Spearman's."""
    top_1_regret: float
    top_8_regret: float
    """Of the fastest among the eight that the model likes best."""
    default_regret: float


def grade(ranker: Ranker | None, examples: Examples) -> Grade:
    """Without a model, every trial gets one score."""
    speeds = examples.speeds
    scores = ranker.scores(examples.rows) if ranker else np.zeros(len(speeds))
    # Ties are shuffled, since trials come in an order that a search chose.
    order = np.lexsort((np.random.default_rng(0).random(len(scores)), -scores))
    correlation = rank_correlation(scores, speeds) or 0.0
    first, eight, default = (_regret(speed, speeds.max()) for speed in (speeds[order[0]], speeds[order[:8]].max(), 1))
    return Grade(examples.workload, examples.label, len(speeds), correlation, first, eight, default)


def is_better(challenger: Sequence[Grade], incumbent: Sequence[Grade]) -> bool:
    """On the same workloads: a clearly higher rank correlation, and favourites that are no slower."""
    pairs = list(zip(challenger, incumbent, strict=True))
    gain = statistics.mean(new.rank_correlation - old.rank_correlation for new, old in pairs)
    loss = statistics.mean(new.top_8_regret - old.top_8_regret for new, old in pairs)
    return gain > _CLEAR_GAIN and loss < _REGRET_SLACK


def rank_correlation(one: Floats, other: Floats) -> float | None:
    """Spearman's. None if either side never varies."""
    if np.ptp(one) > 0 and np.ptp(other) > 0:
        return float(np.corrcoef(_ranks(one), _ranks(other))[0, 1])
    return None


def _regret(speed: float, best: float) -> float:
    return float(np.clip(best / speed - 1, 0, 1)) if speed else 1.0


def _ranks(values: Floats) -> Floats:
    """Ties share their mean rank. SciPy's `rankdata` would slow the API's start."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Floats = (np.cumsum(counts) - (counts - 1) / 2)[places]
    return ranks
