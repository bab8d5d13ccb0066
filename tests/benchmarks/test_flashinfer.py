"""The harness, on definitions written here in flashinfer-bench's format. It loads PyTorch, so it runs as a command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.flashinfer.comparison import difference
from benchmarks.flashinfer.definition import Definition

PRODUCT = "def run(A, B):\n    assert B.shape == (24, 40)\n    return (A.float() @ B.float().t()).half()\n"


def write(folder, name, family="gemm", reference=PRODUCT, constraints=()):
    def tensor(*axes):
        return {"shape": axes, "dtype": "float16"}

    fields = {
        "name": name,
        "op_type": family,
        "axes": {"M": {"type": "var"}, "N": {"type": "const", "value": 24}, "K": {"type": "const", "value": 40}},
        "inputs": {"A": tensor("M", "K"), "B": tensor("N", "K")},
        "outputs": {"C": tensor("M", "N")},
        "constraints": constraints,
        "reference": reference,
    }
    (folder / f"{name}.json").write_text(json.dumps(fields))
    return Definition.read(folder / f"{name}.json")


def run(folder):
    command = [sys.executable, "-m", "benchmarks.flashinfer", folder]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)


@pytest.mark.full
def test_a_mismatch_is_named_and_fails_the_command(tmp_path):
    write(tmp_path, "right")
    write(tmp_path, "wrong", reference=PRODUCT.replace("A.float()", "A.float() * 1.01"))
    done = run(tmp_path)
    assert done.returncode == 1, done.stderr
    assert "right: matches\nwrong: MISMATCH: C differs in" in done.stdout
    assert "| `gemm` | 1 | 2 |" in done.stdout


@pytest.mark.full
def test_what_is_not_expressed_is_listed_and_is_no_failure(tmp_path):
    write(tmp_path, "draw", family="sampling")
    write(tmp_path, "novel", family="unheard_of")
    done = run(tmp_path)
    assert done.returncode == 0, done.stderr
    assert "| `sampling` | 0 | 1 | 1: random numbers" in done.stdout
    assert "| All | 0 | 2 |" in done.stdout


def test_inputs_must_have_the_definitions_shapes_and_keep_its_constraints(tmp_path):
    definition, rng = write(tmp_path, "tall", constraints=["M > 2"]), np.random.default_rng(0)
    assert definition.draw(rng, {"M": 3})["A"].shape == (3, 40)
    with pytest.raises(ValueError, match="M > 2"):
        definition.draw(rng, {"M": 2})
    with pytest.raises(ValueError, match="B has 39 along K"):
        definition.draw(rng, {"M": 3}, B=np.ones((24, 39)))


def test_a_resized_definition_has_the_new_size_in_its_reference(tmp_path):
    narrow = write(tmp_path, "wide").resized({"K": 8}, {40: 8})
    assert narrow.sizes == {"N": 24, "K": 8} and "(24, 8)" in narrow.reference


@pytest.mark.parametrize(
    "found",
    [
        [[1000, -np.inf], [0.01, 0.021]],
        [[1000, -1e30], [0.01, 0.02]],
        [[1000, -np.inf], [np.nan, 0.02]],
        [[1000, -np.inf, 0.01, 0.02]],
    ],
    ids=["a small row beside a large one", "a lost infinity", "a NaN", "another shape"],
)
def test_a_difference_is_found(found):
    expected = np.float32([[1000, -np.inf], [0.01, 0.02]])
    assert difference(expected * np.float32(1.00001), expected) is None
    assert difference(np.float32(found), expected)


def test_a_ranking_may_swap_a_few_neighbours_and_nothing_else():
    expected = np.arange(1000)[None]

    def swapped(first, second):
        found = expected.copy()
        found[0, first], found[0, second] = expected[0, second], expected[0, first]
        return found

    assert difference(swapped(4, 5), expected, is_ranking=True) is None
    assert difference(swapped(4, 5), expected)
    assert difference(swapped(4, 6), expected, is_ranking=True)
    assert difference(swapped(slice(0, None, 2), slice(1, None, 2)), expected, is_ranking=True)
