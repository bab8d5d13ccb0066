"""One operator's bundle on a GPU, beside the default schedule and PyTorch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from measure import timing
from measure.bench.agreement import allowed_difference
from measure.bench.gpu.benchmark import GpuBenchmark, TimedPeer
from measure.bench.implementation import SEED
from measure.bench.results import Comparison, Report
from measure.bench.screening import unranked_note
from ragtune import Kernel, Workload, load_kernel
from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.arrays import view_of
from tuner.ops import program_of
from tuner.ops.ir import Program
from tuner.ops.samples import Lengths, Sampler, shape_of

_BATCHES = 2
Arguments = Mapping[str, Any]


def run_bench(bundle: bytes, default: bytes | None, workload: Workload, device: str, seconds: float) -> Report:
    benchmark, kernels = GpuBenchmark(device), [load_kernel(each, device=device) for each in (bundle, default) if each]
    comparisons = [_comparison(benchmark, kernels, workload, size, seconds) for size in workload.batch_sizes()]
    if benchmark.has_peers and not comparisons[0].peers:
        benchmark.notes.append("No installed peer computes this operator on a GPU.")
    return benchmark.report(workload.operator.canonical(), kernels[0].library.schedule, comparisons)


def _comparison(
    benchmark: GpuBenchmark, kernels: Sequence[Kernel], workload: Workload, size: int, seconds: float
) -> Comparison:
    program, fields, peers = program_of(workload.operator), workload.operator.model_dump(mode="json"), {}
    drawn = [each for each in workload.draw(size, _BATCHES, SEED, held_out=True) if each[program.offsets[0]].any()]
    if not drawn:
        raise InputError(f"the batches of size {size} have no rows, so there is nothing to time")
    if benchmark.has_peers:
        from measure.bench.gpu.peers import peers_of

        peers = peers_of(fields)
    if not peers:
        sampler = Sampler(program, laws=workload.shapes.indices)
        batches: list[Arguments] = [sampler.inputs(lengths, seed) for seed, lengths in enumerate(drawn)]
        return benchmark.run(size, _timers(kernels, batches), [], seconds)

    theirs, timed_peers = list(_tensors(program, drawn, benchmark.peer_device)), list[TimedPeer]()
    batches = [_for_ours(program, tensors, benchmark.shares_device) for tensors in theirs]
    expected = [kernels[0](**arguments) for arguments in batches]
    for name, peer in peers.items():
        with benchmark.adding(timed_peers, name) as timed_peer:
            prepared = [peer(fields, tensors) for tensors in theirs]
            gap = max(_gap(finish(call()), own) for (call, finish), own in zip(prepared, expected, strict=True))
            timed_peer.entry.difference = gap if math.isfinite(gap) else None
            if gap > allowed_difference(program.tolerance):
                timed_peer.entry.note = unranked_note(gap)
                continue
            for call, _ in prepared:
                benchmark.time_too(timed_peer, call)
    wrong = [timed_peer.entry for timed_peer in timed_peers if timed_peer.entry.note.startswith("not ranked")]
    if wrong and all(timed_peer.entry in wrong or timed_peer.entry.difference is None for timed_peer in timed_peers):
        raise RagtuneError(f"no peer agrees with the bundle: {wrong[0].label} was {wrong[0].note}")
    return benchmark.run(size, _timers(kernels, batches), timed_peers, seconds)


def _timers(kernels: Sequence[Kernel], batches: Sequence[Arguments]) -> list[list[timing.Call]]:
    timers = ([kernel.executable.timer(arguments) for arguments in batches] for kernel in kernels)
    return [[timing.SelfTimed(timer) for timer in row if timer] for row in timers]


def _tensors(program: Program, drawn: Sequence[Lengths], device: str) -> Iterator[Arguments]:
    """Normal values, made on the device, since a GPU's batch may have billions. Batches share their weights."""
    import torch

    generator, weights = torch.Generator(device).manual_seed(SEED), dict[str, Any]()
    for lengths in drawn:
        tensors = {name: torch.from_numpy(np.cumsum([0, *each])).to(device) for name, each in lengths.items()}
        for tensor in (each for each in program.inputs if each.name not in weights):
            shape, dtype = shape_of(program, tensor, lengths), getattr(torch, tensor.dtype)
            tensors[tensor.name] = torch.randn(shape, generator=generator, device=device, dtype=dtype)
            if program.is_constant(tensor.name):
                weights[tensor.name] = tensors[tensor.name].div_(math.sqrt(shape[-1]))
        yield tensors | weights


def _for_ours(program: Program, tensors: Arguments, shares_device: bool) -> Arguments:
    """Offsets are in the CPU's memory, and are copied before the timing."""
    on_host = program.offsets if shares_device else tensors.keys()
    return {name: view_of(name, each.cpu()) if name in on_host else each for name, each in tensors.items()}


def _gap(theirs: Any, ours: Any) -> float:
    """The largest difference, as a share of the scale of ours."""
    import torch

    ours = torch.from_numpy(ours.astype(np.float32)) if isinstance(ours, np.ndarray) else ours.float()
    gap = float((theirs.reshape(ours.shape).float() - ours).abs().max() / ours.abs().max())
    return math.inf if math.isnan(gap) else gap
