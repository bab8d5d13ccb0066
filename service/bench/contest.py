"""One bundle against its peers: screen them all on one batch, then time the close ones in turns."""

from __future__ import annotations

import gc
import importlib.metadata
import logging
import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil

from ragtune import Workload
from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.control_groups import within_memory_limit
from ragtune.runtime.kernel import Kernel, load
from ragtune.runtime.target import allowed_cpus, host_target
from service.bench import peers
from service.bench.contestant import WARM_BELOW_SECONDS, Contestant, Prepared, of_kernel
from service.bench.layouts import Batch, as_float32
from service.bench.results import Contest, Effort, Entry, Report
from service.bench.screening import Screened, Screening, allowed_difference, difference
from tuner import cores, throttling
from tuner.ops import program_of
from tuner.ops.samples import Sampler, total_bytes, work_of

SEED = 7919
"""Far from the seeds that trials and finals draw with."""
_PASS_WORK = 1e10
_MOST_BATCHES = 8
_FEWEST_PASSES = 3


def run_bench(
    bundle: bytes, default: bytes | None, workload: Workload, threads: int, seconds: float, effort: Effort
) -> Report:
    """`seconds` is for the interleaved timing of each batch size."""
    kernels = [load(each, threads=threads) for each in (bundle, default) if each]
    libraries = peers.installed()
    missing = [name for name in peers.LIBRARIES if name not in libraries and name != peers.BFLOAT16]
    if "pytorch" in libraries:
        import torch

        # A peer that cannot run gets a note in the report, and need not say so on the terminal too.
        logging.disable(logging.WARNING)
        warnings.filterwarnings("ignore", module="torch|service.bench.peers")
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
    contests = [_contest(kernels, workload, size, seconds, effort) for size in workload.batch_sizes()]
    notes = [f"Not installed: {', '.join(missing)}. pip install 'ragtune[bench]' adds them."] if missing else []
    notes += [] if contests[0].peers else ["No installed peer computes this operator."]
    notes += throttling_notes()
    return Report(
        operator=workload.operator.canonical(),
        device_class=host_target().device_class,
        threads=threads,
        schedule=kernels[0].library.schedule,
        versions={name: importlib.metadata.version(peers.LIBRARIES[name][0]) for name in libraries},
        notes=notes,
        contests=contests,
    )


def throttling_notes() -> list[str]:
    return [
        f"This CPU was throttled, so every time is too long: {why}." for why in throttling.reasons(allowed_cpus())[:1]
    ]


def timed_pass(prepared: Sequence[Sequence[Prepared]], seed: int) -> np.ndarray:
    """Seconds by contestant and batch. Turns are shuffled, so that nobody always runs in the same one's wake."""
    times = np.zeros((len(prepared), len(prepared[0])))
    for turn in np.random.default_rng(seed).permutation(len(prepared)):
        cores.settle()
        times[turn] = [each.seconds() for each in prepared[turn]]
    return times


def _contest(kernels: Sequence[Kernel], workload: Workload, size: int, seconds: float, effort: Effort) -> Contest:
    threads, tolerance = kernels[0].threads, program_of(workload.operator).tolerance
    batches, constants = _draw(kernels[0], workload, size)
    ours = [of_kernel(kernel.bind(**constants) if constants else kernel) for kernel in kernels]
    weights = {name: as_float32(values) for name, values in constants.items()}
    with cores.reserve(threads):
        expected = ours[0](batches[0]).first_run()[1]
        screening = Screening(batches, expected, tolerance, effort)
        screened = [
            each
            for library in peers.installed()
            for each in screening.run(library, peers.engines(library, workload.operator, weights, threads))
        ]
        screened.sort(key=lambda each: each.seconds)
        timed = [each for each in screened if each.contestant]
        if not timed and (wrong := [each for each in screened if each.entry.note.startswith("not ranked")]):
            raise RagtuneError(f"no peer agrees with the bundle: {wrong[0].entry.label} was {wrong[0].entry.note}")
        finalists = _finalists(timed, effort)
        contestants = [*ours, *(each.contestant for each in finalists if each.contestant)]
        times, gaps, passes = _in_turns(contestants, batches, seconds)

    if not max(gaps) <= allowed_difference(tolerance):
        raise RagtuneError(
            f"outputs that agreed on the first batch differ by {max(gaps):.0e} of their scale on another"
        )
    # The first batch's share of the mean is taken from the best peer, whose cost grows as the other peers' does.
    scale = times[len(ours)].mean() / times[len(ours)][0] if finalists else 1.0
    for each in timed:
        each.entry.seconds = each.seconds * scale
    for each, by_batch, gap in zip(finalists, times[len(ours) :], gaps[len(ours) :], strict=True):
        each.entry.seconds, each.entry.difference, each.entry.timing = float(by_batch.mean()), gap, "interleaved"
    return Contest(
        batch_size=size,
        batches=len(batches),
        passes=passes,
        seconds=times[0].mean(),
        default_seconds=times[1].mean() if len(ours) > 1 else None,
        peers=_best_of_each_layout(screened),
    )


def _finalists(fastest_first: list[Screened], effort: Effort) -> list[Screened]:
    """One batch is a noisy guide, so several go on, and more of them when calls are quick."""
    if effort == "thorough" or not fastest_first:
        return fastest_first
    best = fastest_first[0].seconds
    count, margin = (3, 1.25) if best > WARM_BELOW_SECONDS else (6, 1.5)
    close = [each for each in fastest_first[:count] if each.seconds < margin * best]
    best_of_precision = {each.entry.is_float32: each for each in reversed(fastest_first)}
    return close + [each for each in best_of_precision.values() if each not in close]


def _draw(kernel: Kernel, workload: Workload, size: int) -> tuple[list[Batch], dict[str, Any]]:
    """Batches that the search never saw, the most typical first, and the weights."""
    program = program_of(workload.operator)
    work = np.mean([work_of(program, lengths).sum() for lengths in workload.draw(size, 4, SEED, held_out=True)])
    count = min(max(int(_PASS_WORK / work), 2), _MOST_BATCHES)
    first = program.offsets[0]
    drawn = [lengths for lengths in workload.draw(size, count, SEED, held_out=True) if lengths[first].any()]
    if not drawn:
        raise InputError(f"the batches of size {size} have no rows, so there is nothing to time")
    drawn.sort(key=lambda lengths: abs(work_of(program, lengths).sum() - work))
    needed = 3 * sum(total_bytes(program, each) for each in drawn)
    if needed > (available := within_memory_limit(psutil.virtual_memory().available)):
        sizes = f"it takes {needed / 2**30:,.1f} GiB, and {available / 2**30:,.1f} GiB is free"
        raise InputError(f"the workload is too big for this machine's memory: {sizes}")
    sampler, batches = Sampler(program), []
    names = kernel.manifest.signature.constants
    for seed, lengths in enumerate(drawn):
        arrays = sampler.inputs(lengths, seed)
        constants, offsets = {name: arrays.pop(name) for name in names}, arrays.pop(first)
        batches.append(Batch(arrays, offsets, first))
    return batches, constants


def _in_turns(
    contestants: Sequence[Contestant], batches: Sequence[Batch], seconds: float
) -> tuple[np.ndarray, list[float], int]:
    """Median seconds by contestant and batch, each one's difference from the first's output, and the passes made."""
    prepared: list[list[Prepared]] = [[contestant(batch) for batch in batches] for contestant in contestants]
    gaps = np.zeros(len(contestants))
    for column in list(zip(*prepared, strict=True))[1:]:
        expected = column[0].first_run()[1]
        gaps[1:] = np.maximum(gaps[1:], [difference(each.first_run()[1], expected) for each in column[1:]])
    passes: list[np.ndarray] = []
    deadline = time.perf_counter() + seconds
    gc.disable()
    try:
        while len(passes) < _FEWEST_PASSES or time.perf_counter() < deadline:
            passes.append(timed_pass(prepared, len(passes)))
    finally:
        gc.enable()
    return np.median(passes, axis=0), gaps.tolist(), len(passes)


def _best_of_each_layout(screened: Sequence[Screened]) -> list[Entry]:
    best: dict[tuple[str, str], Screened] = {}
    for each in sorted(screened, key=lambda each: (each.entry.timing != "interleaved", each.seconds)):
        best.setdefault((each.entry.library, each.entry.layout), each)
    return [each.entry for each in best.values()]
