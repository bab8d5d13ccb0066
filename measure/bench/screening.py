"""Find each peer's best engine and micro-batch size, on one batch."""

from __future__ import annotations

import math
import resource
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from measure import cores, timing
from measure.bench.agreement import Results, allowed_difference, gap_between
from measure.bench.implementation import Implementation, of_engine
from measure.bench.layouts import BatchLayout, RaggedBatch, variants
from measure.bench.peers import BFLOAT16
from measure.bench.peers.engine import Engine
from measure.bench.results import Entry, Thoroughness
from ragtune.runtime.control_groups import within_memory_limit

QUICK_SECONDS = 0.02
"""A call this short is noisy, and cheap to time again."""
_CLEAR_LOSS = 1.4
_SET_UP_SECONDS = 0.03
_FEW_FAULTS = 5000
_SLOW_SECONDS = {"quick": 0.008, "normal": 0.02, "thorough": math.inf}
_MOST_PADDING = {"quick": 1.25, "normal": 4.0}
"""A slow workload skips layouts that multiply its rows by more."""


@dataclass(frozen=True)
class Screened:
    entry: Entry
    """Its `seconds` are for the one batch."""
    implementation: Implementation | None = None

    @property
    def seconds(self) -> float:
        return self.entry.seconds or math.inf


def entry_of(library: str, engine: Engine, layout: BatchLayout) -> Entry:
    return Entry(library=library, layout=layout.name, variant=engine.name + layout.setting)


def unranked_note(gap: float) -> str:
    return f"not ranked: its output differs from the bundle's by {gap:.0e} of the scale"


class Screening:
    def __init__(
        self, batches: Sequence[RaggedBatch], expected: Results, tolerance: float, thoroughness: Thoroughness
    ) -> None:
        """`expected` is the bundle's output for the first batch. The others must only fit in memory."""
        self._batches, self._expected = batches, expected
        self._tolerance, self._thoroughness = allowed_difference(tolerance), thoroughness
        self._fastest = math.inf

    def run(self, library: str, engines: Sequence[Engine]) -> Iterator[Screened]:
        """Every engine in its first layout, and in the others too. If calls are slow, only the best engine goes on."""
        self._fastest = math.inf if library == BFLOAT16 else self._fastest  # a class of its own, which comes last
        firsts = [list(self._layout(library, engine, engine.layouts[0], math.inf)) for engine in engines]
        times = [min((each.seconds for each in first), default=math.inf) for first in firsts]
        for engine, first, seconds in zip(engines, firsts, times, strict=True):
            yield from first
            if not self._calls_are_slow or seconds == min(times):
                for name in engine.layouts[1:]:
                    yield from self._layout(library, engine, name, seconds)

    @property
    def _calls_are_slow(self) -> bool:
        return _SLOW_SECONDS[self._thoroughness] < self._fastest < math.inf

    def _layout(self, library: str, engine: Engine, name: str, best: float) -> Iterator[Screened]:
        """Larger pieces save calls, but add padding or leave the cache: once they stop paying, they never will."""
        best = best if self._calls_are_slow else math.inf
        for layout in variants(name, len(self._batches[0].lengths)):
            screened = self._try(library, engine, layout)
            yield screened
            bar = min(0.98 * best, _CLEAR_LOSS * self._fastest) if self._calls_are_slow else _CLEAR_LOSS * best
            if self._thoroughness != "thorough" and screened.seconds > bar:
                return
            best = min(best, screened.seconds)

    def _try(self, library: str, engine: Engine, layout: BatchLayout) -> Screened:
        entry = entry_of(library, engine, layout)
        if reason := self._reason_to_skip(engine, layout):
            entry.note = f"skipped: {reason}"
            return Screened(entry)
        implementation = of_engine(engine, layout)
        try:
            prepared = implementation(self._batches[0])
            cores.settle()
            faults, started = _page_faults(), time.perf_counter()
            outputs = prepared()
            seconds, output = time.perf_counter() - started, prepared.join(outputs)
            del outputs  # Later runs then reuse this memory.
        except Exception as error:  # Each library has its own ways to say that it lacks an operator.
            entry.note = f"does not run: {(str(error).strip() or type(error).__name__).splitlines()[0][:160]}"
            return Screened(entry)
        was_cold = _page_faults() - faults > _FEW_FAULTS
        gap = gap_between(output, self._expected)
        if not gap <= self._tolerance:
            entry.note = unranked_note(gap)
            return Screened(entry)
        # A first run pays for new memory and for set-up, so it stands only as a clear loss on warm memory.
        if not self._calls_are_slow or was_cold or seconds < _CLEAR_LOSS * self._fastest + _SET_UP_SECONDS:
            seconds = min(seconds, timing.seconds_of(prepared))
        if seconds < min(2 * self._fastest, QUICK_SECONDS):
            seconds = min(seconds, timing.seconds_of(prepared, passes=2))
        self._fastest = min(self._fastest, seconds)
        entry.seconds, entry.difference, entry.timing = seconds, gap, "screened"
        return Screened(entry, implementation)

    def _reason_to_skip(self, engine: Engine, layout: BatchLayout) -> str | None:
        needed = 0
        for batch in map(layout.recut, self._batches):
            shapes = [(len(group), int(batch.lengths[group].max())) for group in layout.groups(batch.lengths)]
            padding = 1.0 if layout.is_packed else sum(map(math.prod, shapes)) / batch.offsets[-1]
            if self._calls_are_slow and padding > _MOST_PADDING[self._thoroughness]:
                return f"padding multiplies its rows by {padding:.1f}"
            held = sum(array.nbytes for array in (*batch.arrays.values(), *self._expected))
            scratch = max(engine.scratch_bytes(*shape) for shape in shapes)
            needed = max(needed, int(held * padding * len(self._batches)) + scratch)
        if needed > within_memory_limit(psutil.virtual_memory().available) / 2:
            return f"it needs about {needed / 2**30:.0f} GiB of memory"
        return None


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
