"""Batches as a library of dense tensors would see them: every segment as long as the longest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from measure.case import Case
from measure.guards import Guarded
from measure.timing import Call, Effort, time_in_turns
from ragtune.runtime.arrays import Array
from tuner.ops.ir import Program
from tuner.ops.samples import Lengths, batch_bytes, dtype_of, sample_offsets, shape_of, work_of

_EFFORT = Effort(seconds=0.25, fewest_passes=3, enough_noise=0.02)
_PASS_SECONDS = 0.1
_PASS_BYTES = 96 << 20
"""In one pass over the padded batches, unless one batch of each size is more already."""
_MOST_SECONDS = 5.0
_MOST_PASSES = 8
"""Padded batches may take this many times as long as the real ones, even beyond `_MOST_SECONDS`."""
_FILLED_BYTES_A_SECOND = 1e9


@dataclass(frozen=True)
class NotMeasured:
    reason: str


def padded(lengths: Lengths) -> Lengths:
    return {name: np.full_like(each, each.max(initial=0)) for name, each in lengths.items()}


def is_ragged(lengths: Lengths) -> bool:
    return any(each.size and each.min() < each.max() for each in lengths.values())


def padding_ratio(
    real: Sequence[Call],
    full: Sequence[Call],
    sizes: Sequence[int],
    weights: Mapping[int, float],
    before_turn: Callable[[int], None],
) -> float:
    """The mean time of the calls on padded batches over that of the calls on real ones, timed in turns."""
    timings = time_in_turns([real, full], _EFFORT, before_turn, sizes, weights)
    means = [sum(weight * each.by_batch_size[size] for size, weight in weights.items()) for each in timings]
    return means[1] / means[0]


def too_slow(padded_seconds: float, seconds: float) -> NotMeasured | None:
    if padded_seconds <= max(_MOST_SECONDS, _MOST_PASSES * seconds):
        return None
    return NotMeasured(f"padded batches would take about {padded_seconds:,.0f} s, against {seconds:.2g} s")


def affordable(
    program: Program, batches: Sequence[tuple[int, Lengths]], seconds: dict[int, float], memory_bytes: int
) -> list[int] | NotMeasured:
    """The places of the batches to time padded: one of each size, and more while they are cheap.

    `seconds` has the time of a real batch of each size.
    """
    sizes = [size for size, _ in batches]
    growth = [work_of(program, padded(batch)).sum() / work_of(program, batch).sum() for _, batch in batches]
    times = np.array([seconds[size] for size in sizes]) * growth
    held = np.array([batch_bytes(program, padded(batch)) for _, batch in batches], np.float64)
    firsts = [sizes.index(size) for size in seconds]
    if held[firsts].sum() > memory_bytes / 4:
        return NotMeasured(f"padded batches would take {held[firsts].sum() / 2**30:,.1f} GiB of memory")
    filling = held[firsts].sum() / _FILLED_BYTES_A_SECOND
    if objection := too_slow(times[firsts].sum() + filling, sum(seconds.values())):
        return objection
    chosen = list(firsts)
    for place in range(len(batches)):
        more = [*chosen, place]
        if place not in firsts and times[more].sum() <= _PASS_SECONDS and held[more].sum() <= _PASS_BYTES:
            chosen = more
    return chosen


class PaddedCase:
    """A case's weights, with its other inputs repeated to fill the padded batch. It is timed, and never checked."""

    def __init__(self, program: Program, lengths: Lengths, case: Case) -> None:
        full = padded(lengths)
        self.inputs = {name: Guarded.holding(offsets) for name, offsets in sample_offsets(program, full).items()}
        for tensor in program.inputs:
            own, shape = case.inputs[tensor.name], shape_of(program, tensor, full)
            if tensor.pages:  # The pool stays as it is, so the padded segments share its pages.
                self.inputs[tensor.name] = _repeated(own.array[own.array >= 0], shape)
            elif shape == own.array.shape or program.layout(tensor) == "shared":
                self.inputs[tensor.name] = own
            else:
                self.inputs[tensor.name] = _repeated(own.array, shape)
        self.inputs |= {name: case.inputs[name] for name in program.named_sizes}
        self.arrays = {name: guarded.array for name, guarded in self.inputs.items()}
        self.outs = [
            Guarded(own.array.shape if result.batch_wide else shape_of(program, result, full), dtype_of(result))
            for result, own in zip(program.results, case.outs, strict=True)
        ]
        self.work = float(work_of(program, full).sum())


def _repeated(values: Array, shape: Sequence[int]) -> Guarded:
    guarded = Guarded(shape, values.dtype)
    flat, source = guarded.array.reshape(-1), values.reshape(-1)
    if not source.size:
        flat.fill(0)
        return guarded
    whole = flat.size - flat.size % source.size
    flat[:whole].reshape(-1, source.size)[...] = source
    flat[whole:] = source[: flat.size - whole]
    return guarded
