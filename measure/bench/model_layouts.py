"""How a peer of a whole model is given a batch: which micro-batches suit it, and its outputs back in order."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from measure import cores, timing
from measure.bench.implementation import Implementation, Prepared, of_engine
from measure.bench.layouts import BatchLayout, RaggedBatch, as_float32, variants
from measure.bench.peers.engine import Engine

_SCREENED_TOKENS = 1000


def middle(batch: RaggedBatch, fewest: int = 8) -> RaggedBatch:
    """Of a large batch, the sequences in the middle by length, whose micro-batches pad as the others' do."""
    lengths, count = batch.lengths, len(batch.lengths)
    while count >= 2 * fewest and count * lengths.mean() > _SCREENED_TOKENS:
        count //= 2
    kept = np.zeros(len(lengths), bool)
    kept[np.argsort(lengths)[(len(lengths) - count) // 2 :][:count]] = True
    arrays = {name: values[kept.repeat(lengths)] for name, values in batch.arrays.items()}
    return RaggedBatch(arrays, np.concatenate([[0], np.cumsum(lengths[kept])]))


def in_layout(engine: Engine, layout: BatchLayout, by_token: bool) -> Implementation:
    """`by_token` is whether the output has a row for each token, and not one for each sequence."""
    implementation = of_engine(engine, layout)

    def by_sequence(batch: RaggedBatch) -> Prepared:
        order = np.argsort(np.concatenate(layout.groups(batch.lengths)))
        prepared = implementation(batch)
        return replace(prepared, join=lambda parts: [np.concatenate([*map(as_float32, parts)])[order].ravel()])

    return implementation if by_token else by_sequence


def best_layout(engine: Engine, batch: RaggedBatch, passes: int = 1) -> BatchLayout:
    """Larger micro-batches save calls, but add padding and leave the cache: once they lose, they always will."""
    count, times = len(batch.lengths), dict[BatchLayout, float]()
    for layout in [BatchLayout("loop"), *variants("sorted", count + 1)]:
        prepared = of_engine(engine, layout)(batch)
        prepared.calls[0]()  # The first piece is the largest, and pays for new memory.
        cores.settle()
        times[layout] = timing.seconds_of(prepared, passes)
        if times[layout] > 1.03 * min(times.values()):
            break
    return min(times, key=times.__getitem__)
