"""The stated sizes really work."""

import pytest
from cpus import assert_matches, bundle, inputs, operator

import ragtune
from ragtune.limits import MAX_LENGTH, MAX_LENGTHS

FIELDS = [
    {"kind": "linear", "in_features": 5, "out_features": 3, "bias": True},
    {"kind": "segment_softmax", "features": 2},
]


@pytest.mark.parametrize("fields", FIELDS, ids=lambda fields: fields["kind"])
def test_a_sequence_of_a_million_tokens_is_computed_right(fields):
    op = operator(**fields)
    arrays = inputs(op, [MAX_LENGTH])
    assert_matches(op, ragtune.load(bundle(op))(**arrays), arrays)


@pytest.mark.full
def test_ten_million_lengths_of_a_million_tokens_are_tuned_for(cli):
    workload = cli.write("workload.json", {"operator": FIELDS[0]})
    lengths = cli.write("lengths.txt", f"{MAX_LENGTH}\n" * MAX_LENGTHS)
    cli.run("tune", workload, "--lengths", lengths, "--batch-size", 1, "--trials", 2, "--out", "long.ragtune")
    kernel, op = ragtune.load(cli.folder / "long.ragtune"), operator(**FIELDS[0])
    assert kernel.manifest.workload["shapes"]["histogram"] == {str(MAX_LENGTH): MAX_LENGTHS}
    arrays = inputs(op, [MAX_LENGTH, 0, 7])
    assert_matches(op, kernel(**arrays), arrays)
