"""Time kernels in turns, so that whatever else the machine does falls on all of them alike."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tuner.trial import Measurement

Call = Callable[[], object]

_WARM_BELOW_SECONDS = 0.01
"""A shorter call is made once untimed first. A longer one fills the caches itself, in a small part of its time."""
_SHORTEST_SAMPLE_SECONDS = 2e-4
_SHORTEST_TURN_SECONDS = 1e-3
_CLEAR_LOSS = 1.25


@dataclass(frozen=True)
class Effort:
    seconds: float
    fewest_passes: int
    """Unless they would take five times `seconds`."""
    enough_noise: float
    drops_losers: bool


TRIAL = Effort(seconds=0.2, fewest_passes=3, enough_noise=0.004, drops_losers=True)
FINAL = Effort(seconds=1.5, fewest_passes=5, enough_noise=0.002, drops_losers=False)


def time_in_turns(
    calls: Sequence[Sequence[Call]],
    sizes: Sequence[int],
    weights: Mapping[int, float],
    effort: Effort,
    before_turn: Callable[[int], None],
) -> list[Measurement]:
    """`calls[kernel][batch]`, where the first kernel is the control and `sizes` are the batches' sizes."""
    passes: list[NDArray[np.float64]] = []
    started = time.perf_counter()
    gc.disable()
    try:
        while True:
            seconds = np.zeros((len(calls), len(sizes)))
            # The shorter a turn, the more alike the machine is for each kernel. Changing turns has a cost, though.
            turns = min(int(passes[0][0].sum() / _SHORTEST_TURN_SECONDS), len(sizes)) if passes else 1
            for turn, batches in enumerate(np.array_split(range(len(sizes)), max(turns, 1))):
                for kernel in np.roll(np.arange(len(calls)), -len(passes) - turn).tolist():
                    before_turn(kernel)
                    seconds[kernel, batches] = [_seconds_of(calls[kernel][batch]) for batch in batches.tolist()]
            passes.append(seconds)
            results = summarise(np.array(passes), sizes, weights)
            if _is_enough(results, len(passes), time.perf_counter() - started, effort):
                return results
    finally:
        gc.enable()


def summarise(passes: NDArray[np.float64], sizes: Sequence[int], weights: Mapping[int, float]) -> list[Measurement]:
    """From seconds by pass, kernel and batch."""
    share = np.array(list(weights.values()))
    means = np.array([np.equal(sizes, size) / sizes.count(size) for size in weights]).T
    # Interference only ever adds time, so of two middle passes the faster is the truer.
    control = np.quantile(passes[:, 0], 0.5, axis=0, method="lower")
    # Neighbouring turns share a slow spell, which their ratio cancels.
    by_size = (np.median(passes / passes[:, :1], axis=0) * control) @ means
    relative = (by_size / by_size[0]) @ share / share.sum()
    each_pass = passes @ means
    ratios = (each_pass / each_pass[:, :1]) @ share
    deviation = 1.4826 * np.median(np.abs(ratios / np.median(ratios, axis=0) - 1), axis=0)
    return [
        Measurement(
            seconds=float(relative[kernel] * (by_size[0] @ share)),
            relative=float(relative[kernel]) if kernel else 1.0,
            noise=float(deviation[kernel] / math.sqrt(len(passes))),
            by_batch_size=dict(zip(weights, by_size[kernel].tolist(), strict=True)),
        )
        for kernel in range(len(by_size))
    ]


def _is_enough(results: Sequence[Measurement], passes: int, elapsed: float, effort: Effort) -> bool:
    lost = effort.drops_losers and len(results) > 1 and min(r.relative for r in results[1:]) > _CLEAR_LOSS
    if lost and (passes >= 2 or elapsed > effort.seconds):
        return True
    if passes < effort.fewest_passes:
        return elapsed * (passes + 1) / passes > 5 * effort.seconds
    quiet = max(result.noise for result in results) < effort.enough_noise
    return elapsed > effort.seconds or (quiet and elapsed > effort.seconds / 4)


def _seconds_of(call: Call) -> float:
    start = time.perf_counter()
    call()
    first = time.perf_counter() - start
    if first > _WARM_BELOW_SECONDS:
        return first
    repeats = math.ceil(_SHORTEST_SAMPLE_SECONDS / max(first, 1e-6))
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
