"""The benchmark of serving's operators: its cases, its table and its command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.algorithm_cases import AZURE_TRACE
from benchmarks.algorithm_table import Cell
from benchmarks.serving_cases import CASES
from benchmarks.serving_table import row
from measure.bench import peers
from measure.bench.pages import contiguous
from tuner.ops import program_of
from tuner.ops.reference import reference
from tuner.ops.samples import sample_inputs


@pytest.fixture
def folder(tmp_path):
    (tmp_path / AZURE_TRACE).write_text("TIMESTAMP,ContextTokens,GeneratedTokens\nthen,30,4\nnow,50,9\n")
    return tmp_path


@pytest.mark.parametrize("case", CASES)
def test_a_case_has_peers_of_its_own(case, folder):
    for size in CASES[case].sizes:
        assert peers.family_of(CASES[case].workload(size, folder).operator)[0] != "general"


def test_the_contiguous_kernel_is_given_the_same_problem_as_the_paged_one(folder):
    case = CASES["paged_decoding"]
    workload = case.workload(case.main_size, folder)
    paged, plain = (program_of(each.operator) for each in (workload, case.relative("contiguous", workload)))
    arrays = sample_inputs(paged, {"offsets": np.array([1, 2]), "kv_offsets": np.array([17, 5])})
    np.testing.assert_allclose(reference(plain, contiguous(arrays)), reference(paged, arrays), atol=1e-12)


def test_a_row_has_the_tuned_bundles_ratios_and_scratch():
    cell = Cell(
        case="paged",
        size="s",
        threads=2,
        is_main=True,
        is_one_segment=False,
        seconds={"default": 0.004, "tuned": 0.002, "contiguous": 0.001},
        tuned_on_one_thread=[],
        peers={"slow": 0.009, "fast": 0.008},
        prepadded_peers={"padded": 0.006},
        roofline_seconds=0.001,
        bound="memory",
        named_peers={"slow": 0.009},
        scratch_bytes={"default": 1024, "tuned": 4096},
        over_padding=2.5,
    )
    assert row(cell) == (
        "| `paged` | s | 2 | 4.00 | 2.00 | 8.00 | 4.00 | 3.00 | 2.50 | slow 4.50; our contiguous 0.50 "
        "| 4 | 50% of memory | fast |"
    )


@pytest.mark.full
def test_paged_decoding_takes_turns_with_its_relatives_and_its_named_peers(folder):
    out = folder / "cells.json"
    options = ["--case=paged_decoding", "--threads=1", "--trials=0", f"--cache={folder}", f"--out={out}"]
    command = [sys.executable, "-m", "benchmarks.serving", str(folder), *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (cell,) = json.loads(out.read_text())
    assert set(cell["seconds"]) == set(cell["scratch_bytes"]) == {"default", "contiguous", "bfloat16"}
    assert set(cell["named_peers"]) == set(CASES["paged_decoding"].named_peers)
    assert "| `paged_decoding` | 32over8x128 | 1 |" in done.stdout
