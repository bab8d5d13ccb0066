"""A user's operator, from a file to an explained bundle."""

import numpy as np
import pytest
from cpus import BACKEND, HOST, assert_matches, inputs, operator
from expressions import OTHERS

import ragtune
from ragtune.runtime.bundle import merge_bundles

LATE = OTHERS["late interaction"]


@pytest.mark.full
def test_an_expression_is_tuned_from_a_table_and_explained(cli):
    cli.write("late.json", {"operator": {**LATE.canonical(), "precision": "int8"}})
    cli.write("pairs.csv", "query,document\n8,70\n20,33\n")
    columns = ["--column", "offsets=query", "--column", "doc_offsets=document"]
    flags = ["--trials", 3, "--fix", "fuse_stages=segment", "--out", "late.ragtune"]
    (result,) = cli.json("tune", "late.json", "--lengths", "pairs.csv", *columns, *flags)["results"]
    assert result["schedule"]["fuse_stages"] == "segment"
    assert 0 < result["error"] < 6e-2
    kernel = ragtune.load(cli.folder / "late.ragtune")
    arrays = inputs(LATE, {"offsets": [3, 0, 40], "doc_offsets": [500, 4, 0]})
    assert_matches(kernel.manifest.operator, kernel(**arrays), arrays)

    found = cli.json("explain", "late.ragtune")
    assert found["schedule"] == result["schedule"]
    assert found["useful"] == pytest.approx(16 * 128 * (8 * 70 + 20 * 33), rel=0.05)
    assert 0 < found["padding"] < 0.6
    assert found["peak_share"] > 0


def test_explain_prints_the_nest_and_the_padding(cli):
    op = operator("segment_reduce", features=24)
    built = BACKEND.build(op, BACKEND.space(op, HOST, 1).default, HOST, 1)
    (cli.folder / "k").write_bytes(merge_bundles([(built, {})], {"shapes": {"lengths": [10]}}))
    text = cli.run("explain", "k").stdout
    assert "loop_vectors" in text
    assert "for segment b, d by " in text
    assert "7,680 elements" in text
    assert "bound by memory" in text and "Rewrites\n  split_block in out, where length" in text


def test_a_parse_error_reaches_the_user_with_its_place(cli):
    broken = {**OTHERS["convolution"].canonical(), "compute": ["out[i,d] = x[i,d] + y[i]"]}
    cli.write("w.json", {"operator": broken, "shapes": {"lengths": [3]}})
    assert "compute[0], column 21: y is not defined" in cli.run("tune", "w.json", status=2).stderr


def test_padding_is_counted_exactly():
    op, target = (
        operator("attention", heads=1, head_dim=24, causal=True),
        HOST.model_copy(update={"arch": "x86_64", "isa": "avx512"}),
    )
    schedule = BACKEND.space(op, target, 1).parse({"tile_vectors": 1})
    (work,) = BACKEND.work(op, schedule, target, [{"offsets": np.array([20])}])
    assert work.useful == 2 * 210 * 24
    assert work.computed == (16 * 16 + 16 * 20) * 24 + 210 * 32
