import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pyopencl
import pytest
from cpus import assert_matches, inputs, operator
from gpus import SIMULATOR

import ragtune
from measure.candidates.writing import cuda_target, write_folder

SHAPES = {"batch_size": 3, "lengths": [5, 20, 33]}
GROUPED = {"kind": "grouped_matmul", "groups": 3, "in_features": 16, "out_features": 16}


@pytest.mark.full
def test_opencl_is_tuned_through_the_service_then_loaded_explained_and_exported(cli):
    cli.write("w.json", {"operator": GROUPED, "shapes": SHAPES})
    job = cli.json("tune", "w.json", "--backend", "opencl", "--trials", 2, "--out", "k.ragtune")
    (result,) = job["results"]
    assert (job["state"], job["trials_done"]) == ("succeeded", 2)
    assert (list(result["baselines"]), list(result["not_measured"])) == (["padded"], ["peak_share"])
    kernel, arrays = ragtune.load(cli.folder / "k.ragtune", device="opencl:0"), inputs(operator(**GROUPED), [70, 0, 9])
    assert result["device_class"] == kernel.library.target.device_class
    is_cpu = kernel.stream.device.type & pyopencl.device_type.CPU
    assert result["device_class"].endswith("opencl-cpu" if is_cpu else "opencl-gpu")
    assert_matches(operator(**GROUPED), kernel(**arrays), arrays)

    explained = cli.json("explain", "k.ragtune")
    assert explained["seconds"] > 0 and 0 < explained["padding"] < 1
    assert "share weight[" in explained["loop_nest"]
    assert len(cli.json("export", "k.ragtune", "--source", "src")["files"]) == 4  # with the baseline's
    place = cli.folder / "src" / result["device_class"]
    plan = json.loads((place / "launch.json").read_text())
    assert plan["schedule"] == result["schedule"]
    assert all(f"__kernel void {each['kernel']}(" in (place / "kernel.cl").read_text() for each in plan["launches"])
    assert "go together" in cli.run("export", "k.ragtune", status=2).stderr
    assert not cli.processes()


@pytest.mark.full
def test_an_opencl_bundle_is_checked_again(cli):
    cli.write("w.json", {"operator": {"kind": "segment_softmax", "features": 8}, "shapes": SHAPES})
    assert "device='opencl:0'" in cli.run("tune", "w.json", "--backend", "opencl", "--trials", 0, "--out", "k").stdout
    report = cli.json("check", "k", "--against", "default", "--threshold", 100_000)
    assert [library["status"] for library in report["libraries"]] == ["ok", "ok"]


@pytest.mark.parametrize("command", [["serve"], ["worker", "--server", "http://127.0.0.1:1", "--token", "t"]], ids=str)
def test_cuda_with_no_gpu_fails_clearly(cli, command):
    said = cli.run(*command, "--backend", "cuda", status=2, CUDA_VISIBLE_DEVICES="").stderr
    assert "there is no cuda device here" in said


def run_kit(folder, tmp_path):
    """In a new environment that has only NumPy and the simulated CuPy. Its times mean nothing."""
    venv.create(tmp_path / "bare", symlinks=True)
    for place in Path(np.__path__[0]).parent.glob("numpy*"):
        (next(tmp_path.glob("bare/lib/*/site-packages")) / place.name).symlink_to(place)
    command = [tmp_path / "bare/bin/python", folder, "--json", "--turns=1"]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(SIMULATOR)}, capture_output=True, text=True)


@pytest.mark.full
def test_candidates_are_built_with_no_gpu_and_checked_with_no_ragtune(cli, tmp_path):
    cli.write("w.json", {"operator": {"kind": "segment_reduce", "features": 8, "dtype": "bfloat16"}, "shapes": SHAPES})
    written = cli.json("candidates", "w.json", "--count", 2, "--arch", "sm_80", "--out", "folder")["candidates"]
    assert written[0]["schedule"] != written[1]["schedule"]
    folder = cli.folder / "folder"
    assert cli.json("explain", "folder/000.ragtune")["device_class"] == "nvidia-sm-80"
    mean = ragtune.Workload.parse(
        {"operator": {"kind": "segment_reduce", "features": 8, "dtype": "bfloat16", "reduce": "mean"}, "shapes": SHAPES}
    )
    write_folder(tmp_path / "other", mean, cuda_target("sm_80"), {}, 1, 0, print)
    shutil.copy(tmp_path / "other" / "000.ragtune", folder / "001.ragtune")

    done = run_kit(folder, tmp_path)
    assert done.returncode == 1, done.stderr
    found = json.loads(done.stdout)
    right, wrong = found["candidates"]
    assert (found["device"], found["best"]) == ("simulated GPU", "000.ragtune")
    assert right["schedule"] == written[0]["schedule"] and right["seconds"] > 0 and right["kernel_seconds"] > 0
    assert "where the reference has" in wrong["problem"] and "seconds" not in wrong
    with pytest.raises(ragtune.InputError, match="is not empty"):
        write_folder(folder, mean, cuda_target("sm_80"), {}, 1, 0, print)
    with pytest.raises(ragtune.InputError, match="does not compile for 'sm_9'"):
        cuda_target("sm_9")


_PEERS = """
import json, pathlib, sys, torch
from measure.candidates.cases import read_cases
from measure.candidates.benchmark import peer_entries
found = {}
for folder in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    cases = [case for case in read_cases(folder) if case.timed]
    found[folder.name] = {entry.name: entry.problem for entry in peer_entries(cases, "cpu")}
print(json.dumps(found))
"""


@pytest.mark.full
def test_the_peers_compute_the_same_thing_on_pytorchs_cpu_kernels(tmp_path):
    attention = {"kind": "attention", "heads": 4, "head_dim": 16}
    pairs = [{"offsets": 3, "kv_offsets": 20}, {"offsets": 9, "kv_offsets": 12}]
    workloads = {
        "plain": (attention | {"kv_heads": 2}, SHAPES),
        "causal": (attention | {"causal": True, "scale": 0.1}, SHAPES),
        "decoding": (attention | {"cross": True, "causal": True, "window": 4}, {"batch_size": 3, "lengths": pairs}),
        "lopsided": (attention | {"window": [5, 1]}, SHAPES),
        "linear": (
            {"kind": "linear", "in_features": 8, "out_features": 8, "bias": True, "activation": "gelu_tanh"},
            SHAPES,
        ),
        "grouped": (GROUPED | {"dtype": "bfloat16"}, SHAPES),
        "vgemm": ({"kind": "vgemm"}, {"batch_size": 2, "lengths": [{"m_offsets": 3, "n_offsets": 5, "k_offsets": 7}]}),
        "trmm": ({"kind": "trmm"}, {"batch_size": 1, "lengths": [9]}),
    }
    for name, (fields, shapes) in workloads.items():
        workload = ragtune.Workload.parse({"operator": fields, "shapes": shapes})
        write_folder(tmp_path / name, workload, cuda_target("sm_90"), {}, 1, 0, print)
    found = json.loads(
        subprocess.run([sys.executable, "-c", _PEERS, tmp_path], stdout=subprocess.PIPE, check=True).stdout
    )
    found["causal"].pop("jagged attention")  # PyTorch has that only on a GPU.
    assert {name: set(problems.values()) for name, problems in found.items()} == {name: {None} for name in workloads}
