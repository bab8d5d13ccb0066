"""The one timer. Kernels are timed in turns, so that whatever else the machine does falls on all of them alike."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

Call = Callable[[], object]

WARM_BELOW_SECONDS = 0.01
"""A shorter call is made once untimed first. A longer one fills the caches itself, in a small part of its time."""
_SHORTEST_SAMPLE_SECONDS = 2e-4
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
    """How long timing goes on: for `seconds`, and for `fewest_passes` over all kernels and batches."""

    seconds: float
    fewest_passes: int
    enough_noise: float | None = None
    """With this, it adapts: it ends early once the noise is lower, and goes on for longer in a close race.
    It then also gives up on `fewest_passes` that would take five times `seconds`."""
    drops_losers: bool = False
    turn_seconds: float = 1e-3
    """The shorter a turn, the more alike the machine is for each kernel. Changing turns has a cost, though."""


TRIAL = Effort(seconds=0.2, fewest_passes=3, enough_noise=0.004, drops_losers=True)
FINAL = Effort(seconds=1.5, fewest_passes=5, enough_noise=0.002)
ONCE = Effort(seconds=0.0, fewest_passes=1)


@dataclass(frozen=True)
class Timing:
    """One kernel's. The fields that `tuner.trial.Measurement` has too mean the same."""

    seconds: float
    relative: float = 1.0
    noise: float = 0.0
    by_batch_size: dict[int, float] = field(default_factory=dict)
    by_batch: tuple[float, ...] = ()
    passes: int = 1


def time_in_turns(
    calls: Sequence[Sequence[Call]],
    effort: Effort,
    before_turn: Callable[[int], None] = lambda kernel: None,
    sizes: Sequence[int] = (),
    weights: Mapping[int, float] | None = None,
    leader: float = 1.0,
) -> list[Timing]:
    """`calls[kernel][batch]`, where the first kernel is the control.

    Batches count alike, unless their `sizes` and each size's weight are given.
    `leader` is the relative time to beat: that of the task's best trial so far.
    """
    sizes, weights = sizes or [1] * len(calls[0]), weights or {1: 1.0}
    passes: list[NDArray[np.float64]] = []
    started = time.perf_counter()
    gc.disable()
    try:
        while True:
            seconds = np.zeros((len(calls), len(sizes)))
            turns = min(int(passes[0][0].sum() / effort.turn_seconds), len(sizes)) if passes else 1
            for turn, batches in enumerate(np.array_split(range(len(sizes)), max(turns, 1))):
                for kernel in _order(len(calls), len(passes) + turn):
                    before_turn(kernel)
                    seconds[kernel, batches] = [_sample(calls[kernel][batch]) for batch in batches.tolist()]
            passes.append(seconds)
            results = [] if effort.enough_noise is None else summarise(np.array(passes), sizes, weights)
            if is_enough(results, len(passes), time.perf_counter() - started, effort, leader):
                return results or summarise(np.array(passes), sizes, weights)
    finally:
        gc.enable()


def seconds_of(call: Call, passes: int = 1) -> float:
    """One call on its own."""
    return time_in_turns([[call]], Effort(0.0, passes))[0].seconds


def typical(passes: NDArray[np.float64]) -> NDArray[np.float64]:
    """The median. Interference only ever adds time, so of two middle passes the faster is the truer."""
    return np.sort(passes, axis=0)[(len(passes) - 1) // 2, ...]


def batch_weights(sizes: Sequence[int], weights: Mapping[int, float]) -> list[float]:
    """For batches of these sizes. Those of one size share its weight equally."""
    return [weights[size] / sizes.count(size) for size in sizes]


def summarise(passes: NDArray[np.float64], sizes: Sequence[int], weights: Mapping[int, float]) -> list[Timing]:
    """The one estimator, from seconds by pass, kernel and batch."""
    share = np.array(list(weights.values()))
    means = np.array([np.equal(sizes, size) / sizes.count(size) for size in weights]).T
    # Neighbouring turns share a slow spell, which their ratio cancels.
    by_batch = np.median(passes / passes[:, :1], axis=0) * typical(passes[:, 0])
    by_size = by_batch @ means
    relative = (by_size / by_size[0]) @ share / share.sum()
    each_pass = passes @ means
    ratios = (each_pass / each_pass[:, :1]) @ share
    deviation = 1.4826 * np.median(np.abs(ratios / np.median(ratios, axis=0) - 1), axis=0)
    return [
        Timing(
            seconds=float(relative[kernel] * (by_size[0] @ share)),
            relative=float(relative[kernel]) if kernel else 1.0,
            noise=float(deviation[kernel] / math.sqrt(len(passes))),
            by_batch_size=dict(zip(weights, by_size[kernel].tolist(), strict=True)),
            by_batch=tuple(by_batch[kernel].tolist()),
            passes=len(passes),
        )
        for kernel in range(len(by_size))
    ]


def scaled(result: Timing, sample: Timing, whole: Timing) -> Timing:
    """A result on a cheaper sample, in the whole batches' seconds. The other two are one kernel's times on each."""
    sizes = {size: seconds / sample.by_batch_size[size] for size, seconds in whole.by_batch_size.items()}
    by_batch_size = {size: result.by_batch_size[size] * factor for size, factor in sizes.items()}
    return replace(result, seconds=result.seconds * whole.seconds / sample.seconds, by_batch_size=by_batch_size)


def is_enough(results: Sequence[Timing], passes: int, elapsed: float, effort: Effort, leader: float) -> bool:
    """Clear losers stop early, and a close race goes on for longer."""
    if effort.enough_noise is None:
        return passes >= effort.fewest_passes and elapsed >= effort.seconds
    if effort.drops_losers and len(results) > 1:
        errors = 3 if passes > 2 else 0  # Two passes say nothing of the noise.
        lower_bound = min(each.relative * (1 - errors * each.noise) for each in results[1:])
        stage = 2 if passes == 1 and elapsed > effort.seconds else min(passes, len(_CLEAR_LOSSES))
        if lower_bound > leader * _CLEAR_LOSSES[stage - 1]:
            return True
    if passes < effort.fewest_passes:
        return elapsed * (passes + 1) / passes > 5 * effort.seconds
    if max(result.noise for result in results) < effort.enough_noise:
        return elapsed > effort.seconds / 4
    return elapsed > effort.seconds * (_OVERTIME if _is_close(results, leader, effort.enough_noise) else 1)


def _is_close(results: Sequence[Timing], leader: float, enough_noise: float) -> bool:
    """Whether the noise could hide which of the first two is ahead."""
    ranked = sorted([(leader, 0.0), *((each.relative, each.noise) for each in results[1:])])
    if len(ranked) < 2:
        return False
    (first, first_noise), (second, second_noise) = ranked[:2]
    noise = math.hypot(first_noise, second_noise)
    return noise > enough_noise and second / first - 1 < 2 * noise


def _order(count: int, turn: int) -> list[int]:
    """Two kernels alternate. More are shuffled, so that none always runs in the same one's wake."""
    order = np.random.default_rng(turn).permutation(count) if count > 2 else np.roll(np.arange(count), turn)
    return list(order.tolist())


def _sample(call: Call) -> float:
    if isinstance(call, SelfTimed):
        return call()
    start = time.perf_counter()
    call()
    first = time.perf_counter() - start
    if first > WARM_BELOW_SECONDS:
        return first
    repeats = math.ceil(_SHORTEST_SAMPLE_SECONDS / max(first, 1e-6))
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
