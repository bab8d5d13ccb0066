"""Several bundles of one workload and the fastest peers, timed in turns with their outputs compared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from measure import cores, timing
from measure.bench import peers
from measure.bench.agreement import allowed_difference
from measure.bench.implementation import Implementation, of_engine
from measure.bench.kernel import draw_batches, set_up_pytorch, time_and_compare
from measure.bench.layouts import RaggedBatch, for_peers, variants
from measure.bench.peers.engine import Engine
from measure.bench.relatives import of_relative, tolerance_of
from measure.bench.results import PeerChoice, SideBySide
from measure.bench.screening import Screening, entry_of
from ragtune import Kernel, Workload, load
from ragtune.errors import RagtuneError
from ragtune.runtime.executors.cpu.executable import CpuExecutable
from tuner.ops import program_of

_MOST_BATCHES = 4
_SHORTLIST = (5, 2.5)
"""How many peers of each kind stay, and within what multiple of the best time. It is wide, since it is kept."""
_FINALISTS = (3, 1.25)


@dataclass(frozen=True)
class _Peer:
    implementation: Implementation
    is_prepadded: bool


def run_side_by_side(
    bundles: Mapping[str, tuple[bytes, int]], workload: Workload, threads: int, seconds: float, choice: PeerChoice
) -> SideBySide:
    """At the workload's smallest batch size. Every output must agree with the first bundle's.

    A later bundle may be of a related operator, which is given the same values in its own form.
    """
    program, size = program_of(workload.operator), min(workload.batch_sizes())
    kernels = [load(bundle, threads=count) for bundle, count in bundles.values()]
    libraries = [each for each in peers.installed() if choice.libraries is None or each in choice.libraries]
    if "pytorch" in libraries:
        set_up_pytorch(threads)
    batches, constants = draw_batches(kernels[0], workload, size, _MOST_BATCHES)
    bound = [kernel.bind(**constants) if constants else kernel for kernel in kernels]
    ours = [of_relative(kernel, workload.operator) for kernel in bound]
    weights = for_peers(constants)
    engines = {library: peers.engines(library, workload.operator, weights, threads) for library in libraries}
    known, shortlist = _by_label(engines, size), choice.shortlist
    with cores.reserve(threads):
        expected = ours[0](batches[0]).output()
        if shortlist and set(shortlist) <= set(known):
            first_times = {label: _seconds(known[label], batches[0]) for label in shortlist}
        else:
            screening = Screening(batches, expected, program.tolerance, "normal")
            screened = [each for library in engines for each in screening.run(library, engines[library])]
            first_times = {each.entry.label: each.seconds for each in screened if each.implementation}
            shortlist = _closest(first_times, known, choice.named, *_SHORTLIST)
        if not first_times:
            raise RagtuneError("no installed peer runs and agrees with the bundle")
        finalists = _closest(first_times, known, choice.named, *_FINALISTS)
        implementations = [*ours, *(known[label].implementation for label in finalists)]
        times, gaps = time_and_compare(implementations, batches, seconds)

    names = [*bundles, *finalists]
    tolerances = [*(tolerance_of(each, workload.operator) for each in kernels), *[program.tolerance] * len(finalists)]
    for name, gap, tolerance in zip(names, gaps, tolerances, strict=True):
        if not gap <= allowed_difference(tolerance):
            raise RagtuneError(f"{name} differs from {names[0]} by {gap:.0e} of the output's scale")
    found = {name: each.seconds for name, each in zip(names, times, strict=True)}
    named = {name: [found[label] for label in finalists if name in label] for name in choice.named}
    return SideBySide(
        bundles={name: found[name] for name in bundles},
        peers={label: found[label] for label in finalists if not known[label].is_prepadded},
        prepadded_peers={label: found[label] for label in finalists if known[label].is_prepadded},
        shortlist=list(shortlist),
        batches=[{name: np.diff(batch.arguments[name]) for name in program.offsets} for batch in batches],
        named_peers={name: min(each) for name, each in named.items() if each},
        scratch_bytes={name: _scratch_bytes(kernel) for name, kernel in zip(bundles, bound, strict=True)},
    )


def _by_label(engines: Mapping[str, Sequence[Engine]], batch_size: int) -> dict[str, _Peer]:
    known = {}
    for library in engines:
        for engine in engines[library]:
            for layout in (layout for name in engine.layouts for layout in variants(name, batch_size)):
                is_prepadded = engine.pads_untimed or (layout.name in ("sorted", "padded") and batch_size > 1)
                known[entry_of(library, engine, layout).label] = _Peer(of_engine(engine, layout), is_prepadded)
    return known


def _scratch_bytes(kernel: Kernel) -> int:
    assert isinstance(kernel.executable, CpuExecutable)
    return kernel.executable.runner.scratch_bytes


def _seconds(peer: _Peer, batch: RaggedBatch) -> float:
    prepared = peer.implementation(batch)
    cores.settle()
    return timing.seconds_of(prepared, passes=2)


def _closest(
    times: Mapping[str, float], known: Mapping[str, _Peer], named: Sequence[str], count: int, margin: float
) -> list[str]:
    """The fastest on packed inputs, the fastest of all, and the fastest of each name."""
    everyone = sorted(times, key=times.__getitem__)
    packed = [label for label in everyone if not known[label].is_prepadded]
    close = [label for some in (packed, everyone) for label in some[:count] if times[label] <= margin * times[some[0]]]
    for name in named:
        close += [label for label in everyone if name in label][:1]
    return list(dict.fromkeys(close))
