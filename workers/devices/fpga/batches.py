"""Which rows a simulator runs: a sample of tokens for a trial, and whole batches for a finalist."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from measure.plan import plan_for, sample_of
from ragtune import Workload
from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from ragtune.runtime.executors.fpga.simulator import MEMORY_BYTES
from tuner.backends.fpga.chains import chain_of
from workers.board import memory_bytes

_SAMPLE_WORK = 1.5e8
"""Multiply-adds for all batch sizes together: a second or two of simulation."""
_FEWEST_ROWS = 32
_MOST_ROWS = 4096
_PADDED_PASSES = 6
MOST_WORK = 1e11


@dataclass(frozen=True)
class SimulatedBatch:
    size: int
    lengths: Array
    stands_for: float
    """The whole batch's rows over these."""


def row_work(workload: Workload) -> int:
    return sum(link.inputs * link.outputs for link in chain_of(workload.operator).links)


@functools.lru_cache(maxsize=8)
def batches_of(workload: Workload, whole: bool) -> list[SimulatedBatch]:
    """One for each batch size. Whole ones are held out from the search. Raises InputError if they are too much."""
    chain, plan = chain_of(workload.operator), plan_for(workload, True, memory_bytes(), brief=True)
    drawn = [(size, lengths) for size, batch in plan.batches for lengths in batch.values()]
    rows = [int(lengths.sum()) for _, lengths in drawn]
    if (work := sum(rows) * row_work(workload)) > MOST_WORK:
        limit = f"a simulated FPGA takes {MOST_WORK:.0e}"
        raise InputError(f"a batch of each size is {work:.1e} multiply-adds, and {limit}: use smaller batches")
    weights = row_work(workload) * (workload.operator.segments or 1)
    if weights + max(rows) * (chain.links[0].inputs + 2 * chain.links[-1].outputs) > MEMORY_BYTES:
        raise InputError(f"the weights and a batch do not fit the simulated FPGA's {MEMORY_BYTES >> 20} MiB")
    if whole:
        return [SimulatedBatch(size, lengths, 1.0) for size, lengths in drawn]
    batches: list[SimulatedBatch] = []
    for size, _ in drawn:
        (lengths,) = max(workload.draw(size, 2, 0), key=lambda batch: sum(map(np.sum, batch.values()))).values()
        sample = sample_of(lengths, affordable_rows(workload) // len(drawn) + 1)
        batches.append(SimulatedBatch(size, sample, max(rows[len(batches)], 1) / max(int(sample.sum()), 1)))
    return batches


def affordable_rows(workload: Workload) -> int:
    return min(max(int(_SAMPLE_WORK / row_work(workload)), _FEWEST_ROWS), _MOST_ROWS)


def most_padded_rows(workload: Workload) -> float:
    """Padded batches may take as long to simulate as a final round's few finalists, or as a few trials."""
    rows = sum(int(batch.lengths.sum()) for batch in batches_of(workload, whole=True))
    return min(_PADDED_PASSES * max(rows, affordable_rows(workload)), MOST_WORK / row_work(workload))
