"""Time kernels in turns, so that whatever else the machine does falls on all of them alike."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tuner.trial import Measurement

Call = Callable[[], object]

_WARM_BELOW_SECONDS = 0.01
"""A shorter call is made once untimed first. A longer one fills the caches itself, in a small part of its time."""
_SHORTEST_SAMPLE_SECONDS = 2e-4
_SHORTEST_TURN_SECONDS = 1e-3
_CLEAR_LOSSES = (2.0, 1.25, 1.05)
"""Over the leader's time, after one pass, two, and more. From the third on, the noise must not explain it."""
_OVERTIME = 3
"""How many times `seconds` it may take while the noise hides who leads."""


@dataclass(frozen=True)
class SelfTimed:
    """A call that warms up and times itself, as by a device's own clock."""

    seconds: Callable[[], float]

    def __call__(self) -> float:
        return self.seconds()


@dataclass(frozen=True)
class Effort:
    seconds: float
    fewest_passes: int
    """Unless they would take five times `seconds`."""
    enough_noise: float
    drops_losers: bool


TRIAL = Effort(seconds=0.2, fewest_passes=3, enough_noise=0.004, drops_losers=True)
FINAL = Effort(seconds=1.5, fewest_passes=5, enough_noise=0.002, drops_losers=False)
ONCE = Effort(seconds=0.0, fewest_passes=1, enough_noise=math.inf, drops_losers=False)
EMULATED = Effort(seconds=0.05, fewest_passes=2, enough_noise=math.inf, drops_losers=True)
"""An emulator's times mean little, however steady they are."""


def time_in_turns(
    calls: Sequence[Sequence[Call]],
    sizes: Sequence[int],
    weights: Mapping[int, float],
    effort: Effort,
    before_turn: Callable[[int], None],
    leader: float = 1.0,
) -> list[Measurement]:
    """`calls[kernel][batch]`, where the first kernel is the control and `sizes` are the batches' sizes.

    `leader` is the relative time to beat: that of the task's best trial so far.
    """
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
            if is_enough(results, len(passes), time.perf_counter() - started, effort, leader):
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


def scaled(result: Measurement, sample: Measurement, whole: Measurement) -> Measurement:
    """A result on a cheaper sample, in the whole batches' seconds. The other two are one kernel's times on each."""
    sizes = {size: seconds / sample.by_batch_size[size] for size, seconds in whole.by_batch_size.items()}
    by_batch_size = {size: result.by_batch_size[size] * factor for size, factor in sizes.items()}
    return replace(result, seconds=result.seconds * whole.seconds / sample.seconds, by_batch_size=by_batch_size)


def is_enough(results: Sequence[Measurement], passes: int, elapsed: float, effort: Effort, leader: float) -> bool:
    """Clear losers stop early, and a close race goes on for longer."""
    if effort.drops_losers and len(results) > 1:
        hope = min(each.relative * (1 - 3 * each.noise * (passes > 2)) for each in results[1:])
        if hope > leader * _CLEAR_LOSSES[min(passes + (elapsed > effort.seconds and passes == 1), 3) - 1]:
            return True
    if passes < effort.fewest_passes:
        return elapsed * (passes + 1) / passes > 5 * effort.seconds
    if max(result.noise for result in results) < effort.enough_noise:
        return elapsed > effort.seconds / 4
    return elapsed > effort.seconds * (_OVERTIME if _is_close(results, leader, effort.enough_noise) else 1)


def _is_close(results: Sequence[Measurement], leader: float, enough_noise: float) -> bool:
    """Whether the noise could hide which of the first two is ahead."""
    field = sorted([(leader, 0.0), *((each.relative, each.noise) for each in results[1:])])
    if len(field) < 2:
        return False
    (first, first_noise), (second, second_noise) = field[:2]
    noise = math.hypot(first_noise, second_noise)
    return noise > enough_noise and second / first - 1 < 2 * noise


def _seconds_of(call: Call) -> float:
    if isinstance(call, SelfTimed):
        return call()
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
