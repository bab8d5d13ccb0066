"""What must move, what padding costs, and the roof over a real kernel."""

import numpy as np
import pytest
from cpus import BACKEND, HOST, operator

import ragtune
from measure.padding import NotMeasured, affordable
from measure.roofline import roofline_of
from measure.traffic import moved_bytes
from tuner.ops import program_of


def batch(*lengths):
    return {"offsets": np.array(lengths)}


def default_kernel(op):
    return ragtune.load(BACKEND.build(op, BACKEND.space(op, HOST, 1).default, HOST, 1))


def bags(rows):
    return program_of(
        operator(
            "expression",
            dims={"e": "offsets", "d": 16, "n": {"typical": rows}},
            inputs={"table": ["n", "d"], "at": {"dims": ["e"], "index_into": "n"}},
            compute=["out[b,d] = sum(e, table[at[e],d])"],
        )
    )


def test_of_a_table_only_the_rows_that_are_read_must_move():
    index_bytes = 1000 * np.dtype(bags(4).tensor("at").dtype).itemsize
    assert moved_bytes(bags(10**8), batch(400, 600)) == pytest.approx((1000 + 2) * 64 + index_bytes, rel=1e-3)
    assert moved_bytes(bags(4), batch(400, 600)) == pytest.approx((4 + 2) * 64 + index_bytes)


def test_an_empty_group_moves_no_weights_and_a_packed_weight_moves_less():
    grouped = program_of(operator("grouped_matmul", groups=4, in_features=8, out_features=8))
    assert moved_bytes(grouped, batch(0, 3, 0, 0)) == 4 * (64 + 2 * 3 * 8)
    int8 = program_of(operator("linear", in_features=8, out_features=8, precision="int8"))
    assert moved_bytes(int8, batch(3)) == 64 + 4 * 2 * 3 * 8


def test_a_large_product_is_bound_by_its_own_multiply_adds_and_a_sum_by_memory():
    kernel = default_kernel(operator("linear", in_features=512, out_features=512))
    roof = roofline_of(kernel, [batch(100, 300), batch(200, 600)])
    (peak,) = roof.peaks.values()
    assert (roof.bound, roof.seconds) == ("arithmetic", pytest.approx(600 * 512 * 512 / peak))
    assert roof.share_of(4 * roof.seconds) == 0.25

    summing = default_kernel(operator("segment_reduce", features=64))
    cached, large = (roofline_of(summing, [batch(rows)]) for rows in (500, 250_000))
    assert (cached.bound, cached.peaks) == ("memory", {})
    assert large.seconds / 250_000 > cached.seconds / 500 > 0


def test_padding_that_is_out_of_reach_gets_a_reason():
    attention, power_law = program_of(operator("attention", heads=1, head_dim=8)), batch(*[1] * 999, 20_000)
    assert affordable(attention, [(2, batch(5, 9)), (2, batch(3, 4))], {2: 1e-5}, 1 << 30) == [0, 1]
    too_big, too_slow = (affordable(attention, [(1000, power_law)], {1000: 0.5}, room) for room in (1 << 30, 1 << 40))
    assert too_big == NotMeasured("padded batches would take 2.4 GiB of memory")
    assert "s, against 0.5 s" in too_slow.reason
