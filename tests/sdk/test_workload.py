import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from ragtune import InputError, Workload
from ragtune.shapes import Shapes

ATTENTION = {"kind": "attention", "heads": 8, "head_dim": 64}
GROUPED = {"kind": "grouped_matmul", "groups": 3, "in_features": 4, "out_features": 4}
EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.json"))


def workload(operator=ATTENTION, **shapes):
    return Workload.parse({"operator": operator, "shapes": shapes})


def drawn(work, size, count, seed=0, held_out=False):
    return np.array([batch["offsets"] for batch in work.draw(size, count, seed, held_out)])


def test_the_hash_is_that_of_the_documented_form():
    form = (
        '{"operator":{"head_dim":64,"heads":8,"kind":"attention"},'
        '"shapes":{"batch_size":32,"histogram":{"12":2,"7":1}},"version":1}'
    )
    assert workload(lengths=[12, 7, 12]).hash == hashlib.sha256(form.encode()).hexdigest()


def test_spelling_does_not_change_the_hash():
    spelled = {**ATTENTION, "causal": False, "kv_heads": 8, "scale": 0.125, "dtype": "float32", "precision": "float32"}
    alike = [
        workload(lengths=[12, 7, 12]),
        workload(dict(reversed(spelled.items())), batch_size=[32], lengths=np.array([7, 12, 12])),
        workload(batch_size={"32": 0.3}, histogram={"012": 2, "7": 1, "9": 0}),
        workload(lengths=[{"offsets": 12}, 7.0, np.int32(12)]),
    ]
    assert len({one.hash for one in alike}) == len(set(alike)) == 1
    assert workload(batch_size={"1": 90, "64": 10}, lengths=[3]) == workload(batch_size={64: 0.1, 1: 0.9}, lengths=[3])
    normal = {"name": "normal", "mean": 40, "std": 5, "max": 99}
    assert workload(distribution=normal).hash == workload(distribution={**normal, "mean": 40.0, "min": 1}).hash


def test_meaning_changes_the_hash():
    different = [
        workload(lengths=[12, 7]),
        workload(lengths=[12, 7, 7]),
        workload(lengths=[12, 7], batch_size=2),
        workload(batches=[[12, 7]]),
        workload(batches=[[7, 12]]),
        workload({**ATTENTION, "causal": True}, lengths=[12, 7]),
    ]
    assert len({one.hash for one in different}) == 6
    assert len({one.operator_hash for one in different}) == 2


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_survives_a_round_trip(path):
    first = Workload.parse(json.loads(path.read_text()))
    assert Workload.parse(json.loads(json.dumps(first.to_json()))).hash == first.hash


def test_draws_follow_the_sample_and_the_seed():
    work = workload(histogram={"0": 1, "10": 7, "500": 2})
    assert np.unique(drawn(work, 25, 4), return_counts=True)[1].tolist() == [10, 70, 20]
    assert (drawn(work, 25, 4) == drawn(work, 25, 4)).all()
    assert (drawn(work, 25, 4) != drawn(work, 25, 4, seed=1)).any()
    assert (drawn(work, 25, 4) != drawn(work, 25, 4, held_out=True)).any()


@pytest.mark.parametrize(
    ("distribution", "low", "median", "high"),
    [
        ({"name": "uniform", "min": 3, "max": 7}, 3, 5, 7),
        ({"name": "normal", "mean": 10, "std": 20, "max": 30}, 1, 10, 30),
        ({"name": "lognormal", "median": 40, "sigma": 2, "max": 512}, 1, 40, 512),
        ({"name": "zipf", "exponent": 1, "min": 0, "max": 3}, 0, 1, 3),
    ],
)
def test_a_distribution_reaches_both_bounds(distribution, low, median, high):
    lengths = drawn(workload(distribution=distribution), 100, 20)
    assert (lengths.min(), np.median(lengths), lengths.max()) == (low, median, high)


def test_held_out_recorded_batches_are_never_searched():
    work = workload(GROUPED, batches=[[n, 0, 9] for n in range(8)] * 2)
    seen, held = ({tuple(row) for row in drawn(work, 3, 30, held_out=side)} for side in (False, True))
    assert (len(seen), len(held), seen & held) == (6, 2, set())


def test_batch_sizes_are_weights():
    assert workload(batch_size={"64": 10, "1": 90}, lengths=[3]).batch_sizes() == {1: 0.9, 64: 0.1}
    assert workload(batches=[[1], [2], [3], [4, 5]]).batch_sizes() == {1: 0.75, 2: 0.25}
    assert workload(GROUPED, lengths=[3]).batch_sizes() == {3: 1.0}


def test_records_are_counted_whole():
    records = [{"offsets": 1, "kv_offsets": 900}, {"kv_offsets": 900, "offsets": 1}, {"offsets": 2, "kv_offsets": 5}]
    shapes = Shapes(lengths=records).canonical_for(("offsets", "kv_offsets"), None)
    assert shapes.histogram == {"kv_offsets=5,offsets=2": 1, "kv_offsets=900,offsets=1": 2}
    with pytest.raises(ValueError, match="needs a length for offsets and kv_offsets"):
        Shapes(lengths=[3]).canonical_for(("offsets", "kv_offsets"), None)


@pytest.mark.parametrize(
    ("operator", "shapes", "message"),
    [
        ({**ATTENTION, "head": 1}, {"lengths": [1]}, "unknown field operator.head"),
        ({"kind": "conv"}, {"lengths": [1]}, "kind 'conv' is not supported: the choices are"),
        ({**ATTENTION, "dtype": "float64"}, {"lengths": [1]}, "operator.dtype: 'float64' is not supported"),
        ({**ATTENTION, "kv_heads": 3}, {"lengths": [1]}, "kv_heads must divide heads"),
        ({**ATTENTION, "heads": 0}, {"lengths": [1]}, "operator.heads: must be greater than or equal to 1, not 0"),
        (ATTENTION, {"length": [1]}, "unknown field shapes.length"),
        (ATTENTION, {"lengths": [1, -2]}, r"lengths\[1\] must be a whole number .* not -2"),
        (ATTENTION, {"lengths": [float("nan")]}, "not nan"),
        (ATTENTION, {"lengths": [True]}, "not True"),
        (ATTENTION, {"lengths": []}, "from 1 to"),
        (ATTENTION, {"lengths": [1], "histogram": {"1": 1}}, "found lengths and histogram"),
        (ATTENTION, {"lengths": [1], "batch_size": 0}, "a batch size must be"),
        (ATTENTION, {"lengths": [1], "batch_size": {"2": -1}}, "the weight of 2"),
        (ATTENTION, {"histogram": {"1": 0}}, "at least one length"),
        (ATTENTION, {"batches": [[1, 2]], "batch_size": 3}, "leave batch_size out"),
        (ATTENTION, {"distribution": {"name": "uniform", "min": 5, "max": 2}}, "min must not exceed max"),
        (GROUPED, {"lengths": [1], "batch_size": 32}, "batch size must be 3"),
        (GROUPED, {"batches": [[1, 2]]}, "batch size must be 3"),
    ],
)
def test_a_refusal_names_its_cause(operator, shapes, message):
    with pytest.raises(InputError, match=message):
        Workload(operator=operator, shapes=shapes)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"window": 5}, {"window": [4, 4]}),
        ({"window": 5, "causal": True}, {"window": [4, 0], "causal": True}),
        ({}, {"window": [None, None], "lse": False}),
    ],
)
def test_two_spellings_of_a_window_have_one_hash(first, second):
    attention = {"kind": "attention", "heads": 2, "head_dim": 8}
    one, other = (Workload(operator=attention | fields, shapes={"lengths": [3]}) for fields in (first, second))
    assert one.hash == other.hash


@pytest.mark.parametrize(
    ("operator", "problem"),
    [
        ({"kind": "attention", "heads": 2, "head_dim": 8, "window": [-1, 0]}, r"operator.window\[0\]: must be"),
        ({"kind": "linear", "in_features": 100, "out_features": 8, "weights": "int4"}, "128 does not divide 100"),
        ({"kind": "linear", "in_features": 64, "out_features": 8, "group_size": 32}, "set weights to int8 or int4"),
        ({"kind": "moe", "experts": 2, "top_k": 3, "features": 8, "hidden": 8}, "only 2 experts"),
    ],
)
def test_fields_that_do_not_fit_together_are_refused(operator, problem):
    with pytest.raises(InputError, match=problem):
        Workload(operator=operator, shapes={"lengths": [3]})
