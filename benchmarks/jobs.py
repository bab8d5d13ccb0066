"""Timing the bundles that jobs made, apart from those jobs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ragtune
from tuner import cores
from tuner.ops import program_of
from tuner.ops.samples import Lengths, Sampler, aligned_empty, dtype_of, shape_of
from tuner.trial import Measurement
from workers.measuring.timing import Effort, time_in_turns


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
    kernel = ragtune.load(bundle, threads=threads)
    constants = {name: batches[0][name] for name in kernel.manifest.signature.constants}
    kernel = kernel.bind(**constants) if constants else kernel
    return [functools.partial(kernel, **{n: a for n, a in batch.items() if n not in constants}) for batch in batches]


def time_together(calls: Sequence[Sequence[Callable[[], Any]]], seconds: float) -> list[Measurement]:
    """Kernels of one thread, in turns, relative to the first."""
    with cores.reserve(1):
        return time_in_turns(calls, [1] * len(calls[0]), {1: 1.0}, Effort(seconds, 5, 0.0, False), lambda _: None)
