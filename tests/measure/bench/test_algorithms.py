"""The benchmark of algorithms: its cases, its tables and its command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.algorithm_cases import AZURE_TRACE, CASES
from benchmarks.algorithm_table import Cell, tables
from measure.bench import peers


@pytest.mark.parametrize("case", CASES)
def test_a_case_has_three_sizes_and_peers_of_its_own(case, tmp_path):
    (tmp_path / AZURE_TRACE).write_text("TIMESTAMP,ContextTokens,GeneratedTokens\nthen,30,4\nnow,500,9\n")
    workloads = {CASES[case].workload(size, tmp_path) for size in CASES[case].sizes}
    assert len(workloads) >= 3
    assert all(peers.family_of(each.operator)[0] != "general" for each in workloads)


def test_the_summary_takes_the_tuned_time_and_leaves_out_one_long_segment():
    def cell(case, seconds):
        timed = {"seconds": seconds, "peers": {"slow": 9, "fast": 8}, "prepadded_peers": {"padded": 4}}
        kind = {"is_main": True, "is_one_segment": case == "long", "tuned_on_one_thread": []}
        return Cell(case=case, size="s", threads=2, roofline_seconds=1, bound="memory", **timed, **kind)

    cells = [
        cell("first", {"default": 4, "tuned": 1}),
        cell("second", {"default": 4}),
        cell("long", {"default": 20, "one thread": 30}),
    ]
    lines = list(tables(cells))
    assert "| tuned, or else default | main | 2 | 2 | 4.00 | 2.00 | `second` s |" in lines
    assert "| the same with free padding | main | 2 | 2 | 2.00 | 1.00 | `second` s |" in lines
    assert lines[-1] == "| `long` | s | 2 | 30000.00 | 20000.00 | 1.50 |"


@pytest.mark.full
def test_a_cell_is_timed_once_and_then_resumed(tmp_path):
    out = tmp_path / "cells.json"
    options = ["--case=tiny_sums", "--size=main", "--threads=1", "--trials=0", f"--cache={tmp_path}", f"--out={out}"]
    command = [sys.executable, "-m", "benchmarks.algorithms", str(tmp_path), *options, "--resume"]
    first, second = (
        subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    (cell,) = json.loads(out.read_text())
    assert cell["seconds"]["default"] > 0 and cell["peers"]
    assert "| `tiny_sums` | 4 | 1 |" in first.stdout
    assert second.stdout == first.stdout and "timed in" not in second.stderr
