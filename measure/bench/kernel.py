"""One bundle against its peers: screen them all on one batch, then time the close ones in turns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil

from measure import cores, timing
from measure.bench import peers
from measure.bench.agreement import allowed_difference, gap_between
from measure.bench.implementation import SEED, Implementation, Prepared, interleaved, of_kernel
from measure.bench.layouts import RaggedBatch, for_peers
from measure.bench.results import Comparison, Entry, Report, Thoroughness, report_of
from measure.bench.screening import QUICK_SECONDS, Screened, Screening, unranked_note
from ragtune import Kernel, Workload, load
from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.control_groups import within_memory_limit
from tuner.ops import program_of
from tuner.ops.close_calls import has_jumps
from tuner.ops.samples import Sampler, bytes_of, total_bytes, work_of

_PASS_WORK = 1e10
_PASS_BYTES = 1 << 30
_MOST_BATCHES = 8
_FEWEST_PASSES = 3


def run_bench(
    bundle: bytes, default: bytes | None, workload: Workload, threads: int, seconds: float, thoroughness: Thoroughness
) -> Report:
    """`seconds` is for the interleaved timing of each batch size."""
    kernels = [load(each, threads=threads) for each in (bundle, default) if each]
    libraries = peers.installed()
    missing = [name for name in peers.LIBRARIES if name not in libraries and name != peers.BFLOAT16]
    if "pytorch" in libraries:
        set_up_pytorch(threads)
    sizes = workload.batch_sizes()
    comparisons = [comparison(kernels, workload, size, seconds, thoroughness, libraries) for size in sizes]
    notes = (
        [f"Not installed: {', '.join(missing)}. The peers come with pip install 'ragtune[bench]'."] if missing else []
    )
    notes += [] if comparisons[0].peers else ["No installed peer computes this operator."]
    packages = {library: peers.LIBRARIES[library][0] for library in libraries}
    return report_of(workload.operator.canonical(), threads, kernels[0].library.schedule, packages, notes, comparisons)


def set_up_pytorch(threads: int) -> None:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)


def comparison(
    kernels: Sequence[Kernel],
    workload: Workload,
    size: int,
    seconds: float,
    thoroughness: Thoroughness,
    libraries: Sequence[str],
) -> Comparison:
    threads, program = kernels[0].threads, program_of(workload.operator)
    batches, constants = draw_batches(kernels[0], workload, size)
    ours = [of_kernel(kernel.bind(**constants) if constants else kernel) for kernel in kernels]
    weights = for_peers(constants)
    with cores.reserve(threads):
        expected = ours[0](batches[0]).output()
        screening = Screening(batches, expected, program.tolerance, thoroughness)
        screened = [
            each
            for library in libraries
            for each in screening.run(library, peers.engines(library, workload.operator, weights, threads))
        ]
        screened.sort(key=lambda each: each.seconds)
        timed = [each for each in screened if each.implementation]
        wrong = [each for each in screened if each.entry.note.startswith("not ranked")]
        # Where a rank or a comparison is a close call, two right answers differ. The peers' notes then say so.
        if wrong and not timed and not has_jumps(program):
            raise RagtuneError(f"no peer agrees with the bundle: {wrong[0].entry.label} was {wrong[0].entry.note}")
        finalists = _finalists(timed, thoroughness)
        implementations = [*ours, *(each.implementation for each in finalists if each.implementation)]
        times, gaps = time_and_compare(implementations, batches, seconds)

    allowed = allowed_difference(program.tolerance)
    if not max(gaps) <= allowed and not has_jumps(program):
        raise RagtuneError(
            f"outputs that agreed on the first batch differ by {max(gaps):.0e} of their scale on another"
        )
    # The first batch's share of the mean is taken from the best peer, whose cost grows as the other peers' does.
    scale = times[len(ours)].seconds / times[len(ours)].by_batch[0] if finalists else 1.0
    for each in timed:
        each.entry.seconds = each.seconds * scale
    for each, found, gap in zip(finalists, times[len(ours) :], gaps[len(ours) :], strict=True):
        if gap <= allowed:
            each.entry.seconds, each.entry.difference, each.entry.timing = found.seconds, gap, "interleaved"
        else:
            each.entry.seconds, each.entry.difference, each.entry.timing = None, None, None
            each.entry.note = unranked_note(gap)
    return Comparison(
        batch_size=size,
        batches=len(batches),
        passes=times[0].passes,
        seconds=times[0].seconds,
        default_seconds=times[1].seconds if len(ours) > 1 else None,
        peers=_best_of_each_layout(screened),
    )


def _finalists(fastest_first: list[Screened], thoroughness: Thoroughness) -> list[Screened]:
    """One batch is a noisy guide, so several go on, and more of them when calls are quick."""
    if thoroughness == "thorough" or not fastest_first:
        return fastest_first
    best = fastest_first[0].seconds
    count, margin = (3, 1.25) if best > QUICK_SECONDS else (6, 1.5)
    close = [each for each in fastest_first[:count] if each.seconds < margin * best]
    best_of_precision = {each.entry.is_float32: each for each in reversed(fastest_first)}
    return close + [each for each in best_of_precision.values() if each not in close]


def draw_batches(
    kernel: Kernel, workload: Workload, size: int, most: int = _MOST_BATCHES
) -> tuple[list[RaggedBatch], dict[str, Any]]:
    """Batches that the search never saw, the most typical first, and the weights."""
    program = program_of(workload.operator)
    some = workload.draw(size, 4, SEED, held_out=True)
    work = np.mean([work_of(program, lengths).sum() for lengths in some])
    changing = [tensor for tensor in program.inputs if not program.is_constant(tensor.name)]
    held = max(sum(bytes_of(program, tensor, lengths) for tensor in changing) for lengths in some)
    count = min(max(min(int(_PASS_WORK / work), _PASS_BYTES // max(held, 1)), 2), most)
    first = program.offsets[0]
    drawn = [lengths for lengths in workload.draw(size, count, SEED, held_out=True) if lengths[first].any()]
    if not drawn:
        raise InputError(f"the batches of size {size} have no rows, so there is nothing to time")
    drawn.sort(key=lambda lengths: abs(work_of(program, lengths).sum() - work))
    needed = 3 * sum(total_bytes(program, each) for each in drawn)
    if needed > (available := within_memory_limit(psutil.virtual_memory().available)):
        sizes = f"it takes {needed / 2**30:,.1f} GiB, and {available / 2**30:,.1f} GiB is free"
        raise InputError(f"the workload is too big for this machine's memory: {sizes}")
    sampler, batches = Sampler(program, laws=workload.shapes.indices), []
    names = kernel.manifest.signature.constants
    for seed, lengths in enumerate(drawn):
        arrays = sampler.inputs(lengths, seed)
        constants, offsets = {name: arrays.pop(name) for name in names}, arrays.pop(first)
        batches.append(RaggedBatch(arrays, offsets, first))
    return batches, constants


def time_and_compare(
    implementations: Sequence[Implementation], batches: Sequence[RaggedBatch], seconds: float
) -> tuple[list[timing.Timing], list[float]]:
    """Each one's time, and its largest difference from the first's output."""
    prepared: list[list[Prepared]] = [
        [implementation(batch) for batch in batches] for implementation in implementations
    ]
    gaps = np.zeros(len(implementations))
    for column in zip(*prepared, strict=True):
        expected = column[0].output()
        gaps[1:] = np.maximum(gaps[1:], [gap_between(each.output(), expected) for each in column[1:]])
    return interleaved(prepared, seconds, _FEWEST_PASSES), gaps.tolist()


def _best_of_each_layout(screened: Sequence[Screened]) -> list[Entry]:
    best: dict[tuple[str, str], Screened] = {}
    for each in sorted(screened, key=lambda each: (each.entry.timing != "interleaved", each.seconds)):
        best.setdefault((each.entry.library, each.entry.layout), each)
    return [each.entry for each in best.values()]
