"""Find each peer's best engine and micro-batch size, on one batch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import psutil

from service.bench.contestant import WARM_BELOW_SECONDS, Contestant, of_engine
from service.bench.layouts import Array, Batch, Layout, variants
from service.bench.peers import Engine
from service.bench.results import Entry
from tuner import cores

_SAME_OUTPUT = 10
"""A peer's output may differ from the bundle's by this many times the bundle's own tolerance."""
_CLEAR_LOSS = 1.4
_WORSE_MICRO_BATCH = 1.1
_MOST_PADDING = 4.0
"""A slow workload skips layouts that multiply its rows by more."""


@dataclass(frozen=True)
class Screened:
    entry: Entry
    """Its `seconds` are for the one batch."""
    contestant: Contestant | None = None

    @property
    def seconds(self) -> float:
        return self.entry.seconds or math.inf


def difference(output: Array, expected: Array) -> float:
    """As a share of the expected output's scale."""
    scale = max(float(expected.max()), -float(expected.min())) or 1.0
    gap = output - expected
    return float(np.maximum(gap.max(), -gap.min())) / scale


class Screening:
    def __init__(self, batches: Sequence[Batch], expected: Array, tolerance: float, thorough: bool) -> None:
        """`expected` is the bundle's output for the first batch. The others must only fit in memory."""
        self._batches, self._expected = batches, expected
        self._tolerance, self._thorough = _SAME_OUTPUT * tolerance, thorough
        self._fastest = math.inf

    def run(self, library: str, engines: Sequence[Engine]) -> Iterator[Screened]:
        """Every engine in its first layout. In the others too, unless calls are slow and it lost clearly there."""
        firsts = [list(self._layout(library, engine, engine.layouts[0])) for engine in engines]
        times = [min((each.seconds for each in first), default=math.inf) for first in firsts]
        for engine, first, seconds in zip(engines, firsts, times, strict=True):
            yield from first
            if not self._is_frugal or seconds <= _CLEAR_LOSS * min(times):
                for name in engine.layouts[1:]:
                    yield from self._layout(library, engine, name)

    @property
    def _is_frugal(self) -> bool:
        return not self._thorough and WARM_BELOW_SECONDS < self._fastest < math.inf

    def _layout(self, library: str, engine: Engine, name: str) -> Iterator[Screened]:
        best = math.inf
        for layout in variants(name, len(self._batches[0].lengths)):
            screened = self._try(library, engine, layout)
            yield screened
            # Larger micro-batches save calls and add padding: once they stop paying, they do not start again.
            if not self._thorough and screened.seconds > best * (1 if self._is_frugal else _WORSE_MICRO_BATCH):
                return
            best = min(best, screened.seconds)

    def _try(self, library: str, engine: Engine, layout: Layout) -> Screened:
        variant = engine.name + (f", micro-batches of {layout.micro_batch}" if layout.micro_batch else "")
        entry = Entry(library=library, layout=layout.name, variant=variant)
        if reason := self._reason_to_skip(engine, layout):
            entry.note = f"skipped: {reason}"
            return Screened(entry)
        contestant = of_engine(engine, layout)
        try:
            prepared = contestant(self._batches[0])
            cores.settle()
            seconds, output = prepared.first_run()
        except Exception as error:  # Each library has its own ways to say that it lacks an operator.
            entry.note = f"does not run: {(str(error).strip() or type(error).__name__).splitlines()[0][:160]}"
            return Screened(entry)
        gap = difference(output, self._expected)
        if not gap <= self._tolerance:
            entry.note = f"not ranked: its output differs from the bundle's by {gap:.0e} of the scale"
            return Screened(entry)
        # A first run pays for set-up, so a slow one proves little until it has been repeated.
        if not self._is_frugal or seconds < 1.0 + 2 * self._fastest:
            seconds = min(seconds, prepared.seconds())
        if not self._is_frugal and seconds < 2 * self._fastest:
            seconds = min(seconds, prepared.seconds(), prepared.seconds())
        self._fastest = min(self._fastest, seconds)
        entry.seconds, entry.difference, entry.timing = seconds, gap, "screened"
        return Screened(entry, contestant)

    def _reason_to_skip(self, engine: Engine, layout: Layout) -> str | None:
        needed = 0
        for batch in self._batches:
            shapes = [(len(group), int(batch.lengths[group].max())) for group in layout.groups(batch.lengths)]
            padding = 1.0 if layout.is_packed else sum(map(math.prod, shapes)) / batch.offsets[-1]
            if self._is_frugal and padding > _MOST_PADDING:
                return f"padding multiplies its rows by {padding:.0f}"
            held = sum(array.nbytes for array in batch.arrays.values()) + self._expected.nbytes
            needed = max(
                needed, int(held * padding * len(self._batches)) + max(engine.scratch_bytes(*s) for s in shapes)
            )
        if needed > psutil.virtual_memory().available / 2:
            return f"it needs about {needed / 2**30:.0f} GiB of memory"
        return None
