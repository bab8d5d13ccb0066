"""The kit for a borrowed GPU, with Triton's interpreter in the GPU's place."""

import gzip
import json
import shutil
import subprocess
import sys

import pytest
from borrowed import PYTHON, borrowed_python
from manual import ROOT

from benchmarks.gpu_kit.report import write_report
from benchmarks.gpu_kit.steps import Clock, run_step


def test_a_step_that_hangs_or_fails_is_reported_and_leaves_its_time_to_the_others(tmp_path):
    (tmp_path / "hang.py").write_text("import time\nprint('begun', flush=True)\ntime.sleep(600)")
    hung = run_step("hang", ["hang"], 6.0, tmp_path, {"PYTHONPATH": str(tmp_path)})
    assert (hung.problem, hung.output) == ("it was stopped after 6 s", "begun\n")
    assert "No module named absent" in run_step("fail", ["absent"], 60, tmp_path, {}).problem
    clock = Clock(1000, 4)
    assert [clock.take(share) for share in (1, 1, 2)] == pytest.approx([250, 333, 1000], abs=5)


@pytest.mark.parametrize("emulated", [False, True])
def test_the_report_judges_only_measured_times(tmp_path, emulated):
    def cell(seconds, **peers):
        rivals = [{"layout": name, "variant": "", "seconds": time, "note": "no"} for name, time in peers.items()]
        where = {"case": "grouped_matmul", "lengths": "cola", "batch_size": 32}
        return where | {"seconds": seconds, "default_seconds": 1.1 * seconds, "peers": rivals}

    cells = [cell(1.0, loop=9.0, _grouped_mm=1.0), cell(2.0, loop=8.0, _grouped_mm=None)]
    text = write_report(tmp_path, {"device": "cuda:0", "emulated": emulated, "real_lengths": True}, [], cells)
    rows = [
        "grouped_matmul | best | 1.2 | 2 | 2.00 | 1.00 | met",
        "default | 1.2 | 2 | 1.10 | 1.10 | missed",
        "not measured",
    ]
    assert [row in text for row in rows] == [not emulated] * 3


@pytest.mark.full
def test_the_kit_runs_where_nothing_is_installed_and_carries_on_past_a_failure(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_kit", tmp_path / "packed", "--python", PYTHON]
    subprocess.run(command, cwd=ROOT, check=True)
    kit = shutil.move(tmp_path / "packed", tmp_path / "the kit")
    settings = json.loads((kit / "kit.json").read_text())
    operators = settings["rehearsal"]["operators"]
    settings["rehearsal"]["operators"] = {
        "linear": operators["linear"] | {"in_features": -1},
        "attention": operators["attention"],
    }
    (kit / "kit.json").write_text(json.dumps(settings))

    python = borrowed_python(tmp_path / "borrowed", "torch", "triton", "transformers", "onnxruntime", "scipy")
    options = ["--device", "cuda:interpreter", "--tests", "every_operator and norm", "--out", tmp_path / "out"]
    done = subprocess.run([python, kit, *options], capture_output=True, text=True, cwd=tmp_path)
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    failed = [step["name"] for step in report["steps"] if step["problem"]]
    assert (done.returncode, failed) == (1, ["tune linear, batch size 2", "time linear"]), done.stderr
    assert (report["tests"], report["emulated"], report["summary"]) == ({"passed": 1}, True, [])
    timed = [cell for cell in report["cells"] if "problem" not in cell]
    assert [cell["case"] for cell in timed] == ["attention"] * 6 + ["MiniLM"] * 6
    assert all(any("it agrees" in peer["note"] for peer in cell["peers"]) for cell in timed)
    assert b"emulated-triton-interpreter" in gzip.decompress((tmp_path / "out" / "trials.jsonl.gz").read_bytes())
    assert "rehearsal" in (tmp_path / "out" / "report.md").read_text()
