"""Which family knows an expression, and whether its engines give the reference's result, empty segments included."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from measure.bench import peers
from ragtune.operators import Operator

EXAMPLES = Path(__file__).parents[3] / "examples"


def example(name, **changes):
    operator = json.loads((EXAMPLES / f"{name}.json").read_text())["operator"]
    if "dims" in operator:
        small = {dim: 6 + at for at, (dim, size) in enumerate(operator["dims"].items()) if not isinstance(size, str)}
        operator["dims"] |= small
    return operator | changes


def expression(dims, inputs, *compute):
    inputs = {name: list(of) if isinstance(of, str) else of for name, of in inputs.items()}
    return {"kind": "expression", "dims": {"i": "offsets", **dims}, "inputs": inputs, "compute": compute}


def renamed(operator):
    """Every tensor, index and offsets argument gets a name that sorts the other way."""
    names = {
        *operator["dims"],
        *operator["inputs"],
        *(dim for dim in operator["dims"].values() if isinstance(dim, str)),
    }
    new = {name: f"name{99 - at}" for at, name in enumerate(sorted(names))}
    return json.loads(re.sub(r"\w+", lambda word: new.get(word[0], word[0]), json.dumps(operator)))


SQUARE = {"j": "offsets", "d": 5}
KNOWN = {
    "running_sum": "running_sum",
    "linear_attention": "linear_attention",
    "causal_linear_attention": "linear_attention",
    "nearest_point": "nearest",
    "weighted_bags": "bags",
    "neighbour_sum": "bags",
    "low_rank_adapter": "adapter",
    "target_attention": "target_attention",
    "pointwise_attention": "pointwise_attention",
}
CASES = {
    **{name: (family, renamed(example(name))) for name, family in KNOWN.items()},
    "grouped_decoding": ("masked_attention", example("grouped_decoding", head_dim=8)),
    "decoding": ("masked_attention", example("decoding", heads=3, head_dim=8)),
    "tiny_softmax": ("segments", example("tiny_softmax")),
    "a softmax spelled out": ("segments", expression({"f": 3}, {"z": "if"}, "p[i,f] = softmax(i, z[i,f])")),
    "a mirrored mask": ("running_sum", expression({"j": "offsets"}, {"x": "i"}, "y[i] = sum(j, x[j], i >= j)")),
    "one statement, reordered and scaled": (
        "linear_attention",
        expression(SQUARE, {"q": "id", "x": "jd"}, "y[i,d] = sum(j, x[j,d] * sum(d, x[j,d] * q[i,d] / sqrt(len(d))))"),
    ),
    "transposed adapters": (
        "adapter",
        expression(
            {"k": 7, "r": 2},
            {"x": "ik", "a": "bkr", "c": "brk"},
            "y[i,k] = 2 * sum(r, c[b,r,k] * sum(k, x[i,k] * a[b,k,r]))",
        ),
    ),
    "a strict mask": ("general", expression(SQUARE, {"x": "jd"}, "y[i,d] = sum(j, x[j,d], j < i)")),
    "a sum from the end": ("general", expression(SQUARE, {"x": "jd"}, "y[i,d] = sum(j, x[j,d], i <= j)")),
    "the wrong row": ("general", expression(SQUARE, {"x": "jd"}, "y[i,d] = sum(j, x[i,d], j <= i)")),
    "alibi": ("general", example("alibi")),
    "masked folds": (
        "general",
        expression(
            SQUARE,
            {"x": "jd"},
            "m[i,d] = max(j, x[j,d], j < i) + mean(j, x[j,d] * x[i,d], j > i) + (i == b)",
            "y[d,i] = sum(j, softmax(j, m[j,d], j < i) * x[j,d])",
        ),
    ),
    "a convolution": (
        "general",
        expression({"w": 3, "d": 5}, {"x": "id", "f": "wd"}, "y[i,d] = tanh(sum(w, x[i - w,d] * f[w,d]))"),
    ),
    "a paged gather": (
        "general",
        expression(
            {"p": 4, "n": {"typical": 9}, "d": 5},
            {"x": "nd", "table": {"dims": ["b", "p"], "index_into": "n"}},
            "y[b,d] = sum(i, x[table[b,i // 3],d]) / (1 + len(i))",
        ),
    ),
    "flat matrices": (
        "general",
        expression({"j": "columns"}, {"a": "ij", "x": "j"}, "y[i] = sum(j, a[i,j] * x[j]) + min(j, a[i,j])"),
    ),
}
LENGTHS = ([5, 0, 150, 1, 9, 8, 140, 2], [3, 4, 20, 7, 0, 18, 17, 3])


def try_every_peer():
    import numpy as np

    from measure.bench.layouts import RaggedBatch
    from measure.bench.screening import Screening
    from tuner.ops import program_of
    from tuner.ops.reference import reference
    from tuner.ops.samples import sample_inputs

    for case, (_, spec) in CASES.items():
        operator = TypeAdapter(Operator).validate_python(spec)
        program = program_of(operator)
        arrays = sample_inputs(program, dict(zip(program.offsets, map(np.array, LENGTHS), strict=False)))
        expected = [reference(program, arrays).reshape(-1)]
        constants = {name: arrays.pop(name) for name in list(arrays) if program.is_constant(name)}
        batch = RaggedBatch(arrays, arrays.pop(program.offsets[0]), program.offsets[0])
        screening = Screening([batch], expected, program.tolerance, "thorough")
        tried = [screening.run(name, peers.engines(name, operator, constants, 1)) for name in peers.LIBRARIES]
        yield case, [each.entry.model_dump() for library in tried for each in library]


@pytest.fixture(scope="module")
def entries():
    # PyTorch stays out of this process, where other tests load TVM.
    return json.loads(subprocess.run([sys.executable, "-P", __file__], stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("case", CASES)
def test_an_expression_is_known_by_its_structure(case):
    family, spec = CASES[case]
    assert peers.family_of(TypeAdapter(Operator).validate_python(spec))[0] == family


@pytest.mark.parametrize("name", ["late_interaction", "projected_attention"])
def test_names_do_not_matter(name):
    spec = renamed(json.loads((EXAMPLES / f"{name}.json").read_text())["operator"])
    assert peers.family_of(TypeAdapter(Operator).validate_python(spec))[0] == name


@pytest.mark.parametrize("case", CASES)
def test_every_engine_gives_the_references_result(entries, case):
    assert entries[case]
    assert [entry for entry in entries[case] if not entry["seconds"] or entry["difference"] > 1e-4] == []
    assert all(entry["variant"].startswith("general") == (CASES[case][0] == "general") for entry in entries[case])


if __name__ == "__main__":
    print(json.dumps(dict(try_every_peer())))
