"""Loops that change their order to suit memory: runs of rows within a page, and panels in several streams."""

import pytest
from cpus import bundle, check, operator

DECODING = {"offsets": [1, 1, 2, 1, 1], "kv_offsets": [530, 0, 25, 8, 257]}


@pytest.mark.parametrize(
    ("fields", "knobs"),
    [
        ({"page_size": 12}, {"sum_rows": 32, "fetch_rows": 16}),
        ({"page_size": 16, "window": 101}, {"sum_rows": 8, "fetch_rows": 4}),
        pytest.param({"page_size": 8, "cache_dtype": "bfloat16"}, {"fetch_rows": 0}, marks=pytest.mark.full),
        pytest.param({"page_size": 300, "window": 40}, {"sum_rows": 4, "fetch_rows": 64}, marks=pytest.mark.full),
    ],
)
def test_a_sum_down_rows_changes_page_wherever_the_table_does(fields, knobs):
    op = operator("paged_attention", heads=6, kv_heads=2, head_dim=24, **fields)
    check(op, bundle(op, **knobs), [DECODING])


@pytest.mark.parametrize("streams", [8, pytest.param(16, marks=pytest.mark.full)])
def test_a_panel_in_streams_takes_every_step_once_for_few_rows_and_for_many(streams):
    op = operator("linear", in_features=509, out_features=70)
    check(op, bundle(op, streams=streams), [[1], [5], [40], [195]])
