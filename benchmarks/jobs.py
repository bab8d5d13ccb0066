"""Timing the bundles that jobs made, apart from those jobs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ragtune
from measure import cores
from measure.inputs import bound_calls
from measure.timing import Effort, Timing, time_in_turns
from tuner.ops import program_of
from tuner.ops.samples import Lengths, Sampler, aligned_empty, dtype_of, shape_of


def arguments_of(workload: ragtune.Workload, batches: Sequence[Lengths]) -> list[dict[str, Any]]:
    """For each batch, with memory for its result as `out`."""
    program = program_of(workload.operator)
    sampler, result = Sampler(program), program.result
    return [
        sampler.inputs(lengths, 0) | {"out": aligned_empty(shape_of(program, result, lengths), dtype_of(result))}
        for lengths in batches
    ]


def calls_of(bundle: Path | bytes, batches: Sequence[dict[str, Any]], threads: int = 1) -> list[Callable[[], Any]]:
    """With weights bound."""
    return bound_calls(ragtune.load(bundle, threads=threads), batches)


def time_together(calls: Sequence[Sequence[Callable[[], Any]]], seconds: float) -> list[Timing]:
    """Kernels of one thread, in turns, relative to the first."""
    with cores.reserve(1):
        return time_in_turns(calls, Effort(seconds, 5, enough_noise=0.0))
