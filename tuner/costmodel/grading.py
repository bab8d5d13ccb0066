"""How well a model ranks a workload's trials, and whether one model does so better than another."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tuner.costmodel import Examples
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
    varies = np.ptp(scores) > 0 and np.ptp(speeds) > 0
    correlation = float(np.corrcoef(_ranks(scores), _ranks(speeds))[0, 1]) if varies else 0.0
    best = float(speeds.max())
    first, eight, default = (
        max(best / max(float(speed), best / 2) - 1, 0.0) for speed in (speeds[order[0]], speeds[order[:8]].max(), 1.0)
    )
    return Grade(examples.workload, examples.label, len(speeds), correlation, first, eight, default)


def is_better(challenger: Sequence[Grade], incumbent: Sequence[Grade]) -> bool:
    """On the same workloads: a clearly higher rank correlation, and favourites that are no slower."""
    pairs = list(zip(challenger, incumbent, strict=True))
    gain = statistics.mean(new.rank_correlation - old.rank_correlation for new, old in pairs)
    loss = statistics.mean(new.top_8_regret - old.top_8_regret for new, old in pairs)
    return gain > _CLEAR_GAIN and loss < _REGRET_SLACK


def _ranks(values: NDArray[np.float64]) -> NDArray[np.float64]:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: NDArray[np.float64] = (np.cumsum(counts) - (counts - 1) / 2)[places]
    return ranks
