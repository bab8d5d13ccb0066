"""Which batches stand for a workload, and whether they fit the device."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ragtune import Workload
from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from tuner.ops import program_of
from tuner.ops.ir import Program
from tuner.ops.samples import Lengths, batch_bytes, bytes_of, is_weight, work_of

_PASS_WORK = 3e9
"""Multiply-adds in one pass over the batches, unless one batch of each size is more already."""
_PASS_BYTES = 256 << 20
_MOST_BATCHES = 8
_SCATTERED_SEGMENTS = 16384
"""The reference cannot sample the segments of a scatter, and takes a tenth of a millisecond for each."""
_DRAWS = 16
_FEWEST_SEGMENTS = 4
_LONG_ENOUGH = 4096
"""No block, and no portfolio's threshold, is longer."""
_WEIGHT_COPIES = 6
"""The sample, its guarded copy, the reference's float64, and the packed copies of control and candidate."""
_BATCH_COPIES = 2


@dataclass(frozen=True)
class BatchPlan:
    batches: tuple[tuple[int, Lengths], ...]
    """Each with its batch size."""
    weights: dict[int, float]
    is_thinned: bool = False
    """Some batch stands for a larger one. Times on it rank schedules, but are not the workload's."""


@functools.lru_cache(maxsize=8)
def plan_for(
    workload: Workload, held_out: bool, memory_bytes: int, brief: bool = False, thins: bool = True
) -> BatchPlan:
    """Raises InputError, before anything is allocated, if not even one batch of each size fits.

    A `brief` plan has one batch of each size.
    """
    program, weights = program_of(workload.operator), workload.batch_sizes()
    batches: list[tuple[int, Lengths]] = []
    for size in weights:
        sample = workload.draw(size, min(max(4096 // size, 2), 64), 0, held_out)
        work = float(np.mean([work_of(program, batch).sum() for batch in sample]))
        mean_bytes = sum(batch_bytes(program, batch) for batch in sample) / len(sample)
        room = min(_PASS_BYTES, memory_bytes // 16) / max(mean_bytes, 1)
        affordable = min(_PASS_WORK * (2 if held_out else 1) / work, room) / len(weights)
        # Small batches differ more from one another, and cost little.
        count = 1 if brief else min(max(int(affordable), 1), max(_MOST_BATCHES, 32 // size))
        if any(tensor.batch_wide for tensor in program.tensors):
            count = min(count, max(_SCATTERED_SEGMENTS // size, 1))
        batches += [(size, batch) for batch in _typical_draw(workload, size, count, held_out, work)]

    weight_bytes = max(
        sum(bytes_of(program, tensor, batch) for tensor in program.inputs if is_weight(program, tensor))
        for _, batch in batches
    )
    needed = _WEIGHT_COPIES * weight_bytes + _BATCH_COPIES * sum(batch_bytes(program, b) for _, b in batches)
    if needed > memory_bytes:
        raise InputError(
            f"the workload is too big for this device's memory: measuring it takes {needed / 2**30:,.1f} GiB, and "
            f"{memory_bytes / 2**30:,.1f} GiB may be used. Use smaller batches or a smaller operator"
        )
    if held_out or not thins:
        return BatchPlan(tuple(batches), weights)
    thinned = tuple((size, _thinned(program, batch, _PASS_WORK / len(weights))) for size, batch in batches)
    return BatchPlan(thinned, weights, any(new is not old for (_, new), (_, old) in zip(thinned, batches, strict=True)))


def _thinned(program: Program, batch: Lengths, affordable: float) -> Lengths:
    """A cheaper stand-in for a batch that costs several passes: fewer sequences, and if need be shorter ones."""
    work = work_of(program, batch)
    if work.sum() < 4 * affordable:
        return batch
    sample = dict(batch)
    if not program.segments:
        count = min(max(int(len(work) * affordable / work.sum()), _FEWEST_SEGMENTS), len(work))
        kept = np.sort(_evenly(np.argsort(work), count))
        sample = {name: lengths[kept] for name, lengths in batch.items()}
    if work_of(program, sample).sum() > 2 * affordable:
        # A long one keeps its remainder, which decides the tails of its tiles.
        sample = {name: np.minimum(each, _LONG_ENOUGH + each % 256) for name, each in sample.items()}
    return sample if work_of(program, sample).sum() < work.sum() / 2 else batch


def sample_of(lengths: Array, rows: int) -> Array:
    """Some segments, from across the range of lengths. The others are empty, so a group keeps its number."""
    if lengths.sum() <= rows:
        return lengths
    ranked = np.argsort(lengths, kind="stable")[np.count_nonzero(lengths == 0) :]
    count = max(int(len(ranked) * rows / lengths.sum()), 1)
    kept, sample = _evenly(ranked, count), np.zeros_like(lengths)
    sample[kept] = np.minimum(lengths[kept], rows)
    return sample


def _evenly(ranked: Array, count: int) -> Array:
    """The middle one of each of `count` equal slices."""
    middles = (np.arange(count) + 0.5) * len(ranked) / count
    return np.take(ranked, middles.astype(int))


def _typical_draw(workload: Workload, size: int, count: int, held_out: bool, mean_work: float) -> list[Lengths]:
    """Of several draws, the one whose mean work is nearest the distribution's: few batches, and no lucky ones."""
    program = program_of(workload.operator)
    draws = (workload.draw(size, count, seed, held_out) for seed in range(1, 1 + (_DRAWS if size < 4096 else 1)))
    return list(min(draws, key=lambda draw: abs(np.mean([work_of(program, b).sum() for b in draw]) - mean_work)))
