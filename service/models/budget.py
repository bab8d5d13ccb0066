"""Sharing one budget among a model's kernels, by the time that the model spends in each."""

from __future__ import annotations

from collections.abc import Sequence

FEWEST_TRIALS = 4
"""A shorter search does not pay for its final round."""
_WORTH_RESUMING = 0.25


def shares(trials: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that sum to `trials`, in proportion to the weights. Kernels too light to search get none."""
    ranked = sorted(range(len(weights)), key=lambda at: -weights[at])
    while len(ranked) > 1 and trials * weights[ranked[-1]] < FEWEST_TRIALS * sum(weights[at] for at in ranked):
        ranked.pop()
    total = sum(weights[at] for at in ranked)
    exact = {at: trials * weights[at] / total for at in ranked}
    whole = [int(exact.get(at, 0)) for at in range(len(weights))]
    for at in sorted(ranked, key=lambda at: whole[at] - exact[at])[: trials - sum(whole)]:
        whole[at] += 1
    return whole


def pays(share: int, had: int) -> bool:
    """Whether a kernel with a stored best, which has had so many trials, should be searched again."""
    return share > had == 0 or share - had >= max(FEWEST_TRIALS, _WORTH_RESUMING * had)
