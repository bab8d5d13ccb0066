"""Operators that pick tokens by their places, on sequences that are empty or shorter than their reach."""

import numpy as np
import pytest
from graphs import assert_runs_right, offsets_of

from tuner.graph.builder import Builder
from tuner.graph.ir import TOKENS, TensorType


@pytest.mark.full
def test_neighbours_and_the_last_marked_token_stay_within_their_sequence():
    builder = Builder()
    x, marks = (builder.input(name, TensorType((TOKENS, size))) for name, size in (("x", 2), ("marks", 1)))
    last = builder.add("pool", x, builder.add("last_marked", marks), how="at")
    outputs = {"around": builder.add("neighbours", x, size=3), "last": last}
    inputs = {
        "x": np.arange(1, 13, dtype=np.float32).reshape(6, 2),
        "marks": np.array([[1], [1], [0], [1], [0], [0]], np.float32),
    }
    offsets = offsets_of([3, 0, 1, 2, 0])
    model = assert_runs_right(builder.finish(outputs), inputs, offsets)
    around, last = model(**inputs, offsets=offsets, output=["around", "last"])
    assert around[2:5].tolist() == [[3, 4, 5, 6, 0, 0], [0, 0, 7, 8, 0, 0], [0, 0, 9, 10, 11, 12]]
    assert last.tolist() == [[3, 4], [0, 0], [7, 8], [9, 10], [0, 0]]
