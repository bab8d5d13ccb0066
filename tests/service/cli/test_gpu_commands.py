import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyopencl
import pytest
from borrowed import PYTHON, borrowed_python
from cpus import assert_matches, inputs, operator
from gpus import INTERPRETER, bundle
from graphs import model_bundle
from models import import_path, write_model

import ragtune
from measure.bench.session import BenchSession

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


@pytest.mark.full
def test_cuda_is_tuned_in_the_interpreter_then_checked_benched_and_exported(cli):
    cli.write("w.json", {"operator": GROUPED | {"dtype": "bfloat16"}, "shapes": SHAPES})
    here = ("--backend", INTERPRETER)
    (result,) = cli.json("tune", "w.json", *here, "--trials", 3, "--out", "k")["results"]
    assert (result["timing"], result["device_class"]) == ("emulated", "emulated-triton-interpreter-sm-90")
    assert cli.json("explain", "k", *here)["seconds"] is None
    checked = cli.json("check", "k", *here, "--threshold", 100_000)
    assert ([library["status"] for library in checked["libraries"]], checked["timing"]) == (["ok", "ok"], "emulated")
    report = cli.json("bench", "k", *here)
    (contest,) = report["contests"]
    assert report["timing"] == "emulated" and contest["default_seconds"] > 0 and contest["speedup"] is None
    assert {peer["layout"]: peer["difference"] < 0.02 for peer in contest["peers"]} == {
        "loop": True,
        "_grouped_mm": True,
    }
    files = cli.json("export", "k", "--source", "src")["files"]
    assert {Path(each).name for each in files} >= {"kernel.py", "kernel1.ptx", "launch.json"}


@pytest.mark.full
def test_a_model_is_tuned_for_opencl_and_embeds(cli):
    folder = write_model(cli.folder / "tiny", layers=1)
    options = ("--precision", "bfloat16", "--backend", "opencl", "--batch-size", 2, "--trials", 0)
    job = cli.json("model", folder, *options, "--out", "m.ragtune")
    assert (job["state"], job["operator"]["storage"]) == ("succeeded", "bfloat16")
    model, imported = ragtune.load(cli.folder / "m.ragtune", device="opencl"), import_path(folder)
    on_cpu = ragtune.load(model_bundle(imported.graph, text=imported.text, tokenizer=imported.tokenizer))
    np.testing.assert_allclose(model.embed(["a b", "c", ""]), on_cpu.embed(["a b", "c", ""]), atol=0.03)


@pytest.mark.full
@pytest.mark.parametrize("device", ["opencl", INTERPRETER])
def test_a_models_bundle_for_a_gpu_is_tuned_checked_and_benched(cli, device):
    folder, here = write_model(cli.folder / "tiny", layers=1), ("--backend", device)
    shapes = ("--lengths", cli.write("lengths.txt", "3\n12\n"), "--batch-size", 2)
    said = cli.run("model", folder, *shapes, *here, "--trials", 2, "--out", "m").stdout
    timing = "emulated" if device == INTERPRETER else "measured"
    assert ("(emulated)" in said) == (timing == "emulated") and f"device='{device.partition(':')[0]}:" in said
    checked = cli.json("check", "m", *here, "--threshold", 100_000)
    assert checked["passed"] and "the whole model" in checked["libraries"][-1]["detail"]
    (contest,) = cli.json("bench", "m", *here, "--original", folder, "--seconds", 0.1)["contests"]
    assert contest["peers"][0]["difference"] < 1e-4 and (contest["speedup"] is None) == (timing == "emulated")


@pytest.mark.full
def test_candidates_are_built_with_no_gpu_and_checked_with_no_ragtune(cli, tmp_path):
    linear = {"kind": "linear", "in_features": 32, "out_features": 32, "dtype": "bfloat16"}
    for name, fields, count in (("folder", linear, 2), ("other", linear | {"activation": "relu"}, 1)):
        cli.write("w.json", {"operator": fields, "shapes": SHAPES})
        options = ("--count", count, "--arch", "sm_80", "--python", PYTHON, "--out", name)
        written = {
            each["bundle"]: each["schedule"] for each in cli.json("candidates", "w.json", *options)["candidates"]
        }
        assert len({str(each) for each in written.values()}) == count
    assert cli.json("explain", "folder/000.ragtune")["device_class"] == "nvidia-sm-80"
    assert "is not empty" in cli.run("candidates", "w.json", "--out", "folder", status=2).stderr
    assert (
        "does not compile for 'sm_9'"
        in cli.run("candidates", "w.json", "--out", "x", "--arch", "sm_9", status=2).stderr
    )
    shutil.copy(cli.folder / "other" / "000.ragtune", cli.folder / "folder" / "002.ragtune")

    python = borrowed_python(tmp_path / "borrowed", "torch", "triton", "scipy")
    command = [python, cli.folder / "folder", "--json", "--turns=1", f"--device={INTERPRETER}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stdout, done.stderr
    found = json.loads(done.stdout)
    *right, wrong = found["candidates"]
    assert (found["timing"], found["speedups"]) == ("emulated", {}) and found["best"] in ("000.ragtune", "001.ragtune")
    assert all(each["seconds"] > 0 and each["kernel_seconds"] > 0 for each in right)
    assert "where the reference has" in wrong["problem"] and "seconds" not in wrong
    assert "it agrees" in found["peers"][0]["problem"]


@pytest.mark.full
def test_the_peers_compute_the_same_thing_on_pytorchs_cpu_kernels():
    attention = {"kind": "attention", "heads": 4, "head_dim": 16}
    pairs = [{"offsets": 3, "kv_offsets": 20}, {"offsets": 9, "kv_offsets": 12}]
    linear = {"kind": "linear", "in_features": 8, "out_features": 8, "bias": True, "activation": "gelu_tanh"}
    cases = [
        (attention | {"kv_heads": 2}, SHAPES),
        (attention | {"causal": True, "scale": 0.1}, SHAPES),
        (attention | {"cross": True, "causal": True, "window": 4}, {"batch_size": 3, "lengths": pairs}),
        (attention | {"window": [5, 1]}, SHAPES),
        (linear, SHAPES),
        ({"kind": "vgemm"}, {"batch_size": 2, "lengths": [{"m_offsets": 3, "n_offsets": 5, "k_offsets": 7}]}),
        ({"kind": "trmm"}, {"batch_size": 1, "lengths": [9]}),
    ]
    with BenchSession(1, INTERPRETER) as session:
        for fields, shapes in cases:
            workload = ragtune.Workload(operator=fields, shapes=shapes)
            peers = session.bench_alone(bundle(workload.operator, "cuda"), workload, 0.0).contests[0].peers
            # PyTorch has causal jagged attention only on a GPU.
            runs = [peer for peer in peers if not (peer.layout == "jagged" and fields.get("causal"))]
            assert runs and all(peer.difference < 1e-4 for peer in runs), (fields, peers)
