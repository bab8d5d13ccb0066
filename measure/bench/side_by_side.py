"""Several bundles of one workload and the fastest peers, timed in turns with their outputs compared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from measure import cores, timing
from measure.bench import peers
from measure.bench.implementation import Implementation, of_engine, of_kernel
from measure.bench.kernel import draw_batches, set_up_pytorch, time_and_compare
from measure.bench.layouts import RaggedBatch, as_float32, variants
from measure.bench.peers.engine import Engine
from measure.bench.results import SideBySide
from measure.bench.screening import Screening, allowed_difference, entry_of
from measure.check import difference
from ragtune import Workload, load
from ragtune.errors import RagtuneError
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
    bundles: Mapping[str, tuple[bytes, int]], workload: Workload, threads: int, seconds: float, shortlist: Sequence[str]
) -> SideBySide:
    """At the workload's smallest batch size. Every output must agree with the first bundle's."""
    program, size = program_of(workload.operator), min(workload.batch_sizes())
    kernels = [load(bundle, threads=count) for bundle, count in bundles.values()]
    if "pytorch" in peers.installed():
        set_up_pytorch(threads)
    batches, constants = draw_batches(kernels[0], workload, size, _MOST_BATCHES)
    ours = [of_kernel(kernel.bind(**constants) if constants else kernel) for kernel in kernels]
    weights = {name: as_float32(values) for name, values in constants.items()}
    engines = {library: peers.engines(library, workload.operator, weights, threads) for library in peers.installed()}
    known = _by_label(engines, size)
    with cores.reserve(threads):
        if shortlist and set(shortlist) <= set(known):
            first_times = {label: _seconds(known[label], batches[0]) for label in shortlist}
        else:
            screening = Screening(batches, ours[0](batches[0]).output(), program.tolerance, "normal")
            screened = [each for library in engines for each in screening.run(library, engines[library])]
            first_times = {each.entry.label: each.seconds for each in screened if each.implementation}
            shortlist = _closest(first_times, known, *_SHORTLIST)
        if not first_times:
            raise RagtuneError("no installed peer runs and agrees with the bundle")
        finalists = _closest(first_times, known, *_FINALISTS)
        implementations = [*ours, *(known[label].implementation for label in finalists)]
        times, gaps = time_and_compare(implementations, batches, seconds)
        expected = ours[0](batches[0]).output()
        on_first = [difference(each(batches[0]).output(), expected) for each in implementations]

    names = [*bundles, *finalists]
    for name, gap in zip(names, np.maximum(gaps, on_first), strict=True):
        if not gap <= allowed_difference(program.tolerance):
            raise RagtuneError(f"{name} differs from {names[0]} by {gap:.0e} of the output's scale")
    found = {name: each.seconds for name, each in zip(names, times, strict=True)}
    return SideBySide(
        bundles={name: found[name] for name in bundles},
        peers={label: found[label] for label in finalists if not known[label].is_prepadded},
        prepadded_peers={label: found[label] for label in finalists if known[label].is_prepadded},
        shortlist=list(shortlist),
        batches=[{name: np.diff(batch.arguments[name]) for name in program.offsets} for batch in batches],
    )


def _by_label(engines: Mapping[str, Sequence[Engine]], batch_size: int) -> dict[str, _Peer]:
    known = {}
    for library in engines:
        for engine in engines[library]:
            for layout in (layout for name in engine.layouts for layout in variants(name, batch_size)):
                is_prepadded = engine.pads_untimed or (layout.name in ("sorted", "padded") and batch_size > 1)
                known[entry_of(library, engine, layout).label] = _Peer(of_engine(engine, layout), is_prepadded)
    return known


def _seconds(peer: _Peer, batch: RaggedBatch) -> float:
    prepared = peer.implementation(batch)
    cores.settle()
    return timing.seconds_of(prepared, passes=2)


def _closest(times: Mapping[str, float], known: Mapping[str, _Peer], count: int, margin: float) -> list[str]:
    """The fastest on packed inputs, and the fastest of all."""
    everyone = sorted(times, key=times.__getitem__)
    packed = [label for label in everyone if not known[label].is_prepadded]
    close = [label for some in (packed, everyone) for label in some[:count] if times[label] <= margin * times[some[0]]]
    return list(dict.fromkeys(close))
