"""Padding removal: a padded, masked graph becomes one over packed tokens, or is refused.

Each value of the padded graph is one of three things (`values`). One that depends only on weights, shapes, masks and
ids is `Known`: it is computed on a few sample batches (`batches`), and judged by what it holds, not by how an exporter
spelled it. One that depends on the tokens' features is `Packed`: a packed tensor, and a `PaddedLayout` that says where
its rows and features lie in the padded one. Attention's `Scores` wait for their softmax, which makes them
`Probabilities`, and those wait for their values. A module in `rules` says what an operator does to these.
"""

from __future__ import annotations

from dataclasses import replace

from ragtune.errors import InputError
from tuner.graph.ir import Graph
from tuner.graph.padding.batches import LONGEST
from tuner.graph.padding.conventions import conventions
from tuner.graph.padding.packer import GraphPacker, Packing
from tuner.graph.registry import import_all

_MOST_TRIES = 24


def pack(graph: Graph) -> Packing:
    """A file does not say what its mask means. Each reading is tried, and the one that gets furthest is blamed."""
    import_all(f"{__name__}.rules")
    failures: list[tuple[int, InputError]] = []
    waiting = conventions(graph)
    while waiting and len(failures) < _MOST_TRIES:
        convention = waiting.pop(0)
        packer = GraphPacker(graph, convention)
        try:
            return packer.run()
        except InputError as error:
            failures.append((len(packer.values), error))
        # A file may call an axis dynamic, and yet work only at the size that it was traced with.
        for size in dict.fromkeys(packer.example_sizes):
            if not convention.length and 1 < size <= LONGEST:
                waiting.append(replace(convention, length=size))
            if not convention.batch_size and size <= 16:
                waiting.append(replace(convention, batch_size=size))
    raise max(failures, key=lambda failure: failure[0])[1]
