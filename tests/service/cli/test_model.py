"""`ragtune model`, with real boards and the real original."""

import json
import re
import signal

import numpy as np
import pytest
from fpgas import hardware_cache  # noqa: F401
from models import LONGEST, VOCABULARY, import_path, write_model
from padded import write_onnx

import ragtune
from tuner.graph.evaluate import evaluate
from tuner.graph.passes import run_passes


def assert_matches(bundle, folder, tolerance):
    offsets = np.array([0, 3, 3 + LONGEST, 10 + LONGEST])
    inputs = {"input_ids": np.random.default_rng(0).integers(2, VOCABULARY, offsets[-1])}
    model, graph = ragtune.load(bundle), import_path(folder).graph
    inputs |= {name: np.zeros(offsets[-1], np.int64) for name in graph.inputs if name not in inputs}
    expected = evaluate(graph, inputs, offsets)
    for name in model.outputs:
        np.testing.assert_allclose(model(**inputs, offsets=offsets, output=name), expected[name], atol=tolerance)


def test_a_folder_becomes_a_checked_bundle(cli):
    folder = write_model(cli.folder / "my model", layers=1)
    options = ("--lengths", cli.write("lengths.txt", "3\n12\n99\n"), "--batch-size", 4, "--strategy", "random")
    options += ("--compare",)
    done = cli.run("model", "my model", *options, "--trials", 2, "--dump-passes", "passes", "--out", "m.ragtune")
    assert re.search(r"over padding +[\d.]+x.*\n.*use ragtune bench.*\n.*\nshare of peak +\d+%", done.stdout), (
        done.stdout
    )
    assert "33.3% of them were cut to 40" in done.stderr
    assert all(text in done.stdout for text in ("after 2 trials", "against transformers", "attention", "model.embed"))
    assert_matches(cli.folder / "m.ragtune", folder, 1e-4)
    assert ragtune.load(cli.folder / "m.ragtune").embed(["a b", "c"]).shape == (2, 32)
    [fused] = (cli.folder / "passes").glob("*-fuse.txt")
    assert "= kernel(" in fused.read_text() and fused.with_suffix(".dot").read_text().startswith("digraph")
    assert "= kernel(" not in (cli.folder / "passes" / "00-imported.txt").read_text()
    assert not cli.processes()


@pytest.mark.full
def test_a_reranker_on_a_server_is_stopped_and_then_met_by_the_other_commands(cli, until):
    folder, (_, url) = write_model(cli.folder / "reranker", "roberta", labels=1, layers=1), cli.serve()
    server = ("--server", url)
    int8 = (
        "--precision",
        "int8",
        "--calibration",
        cli.write("pairs.txt", "a cat\tis an animal\nthe sun\tis hot\n" * 9),
    )
    running = cli.start("model", folder, *int8, "--trials", 9999, "--json", "--dump-passes", *server)
    until(lambda: "best " in running.stderr.readline() or running.poll() is not None, 400)
    running.send_signal(signal.SIGINT)
    job = json.loads(cli.finish(running).stdout)
    assert (job["state"], job["operator"]["precision"]) == ("cancelled", "int8")
    assert job["operator"]["calibration"] and all(0 < layer["error"] < 0.1 for layer in job["calibration"])
    assert len(job["calibration"]) >= 4

    assert "kernel 1 " in cli.run("best", job["workload_hash"], "--out", "r.ragtune", *server).stdout
    assert_matches(cli.folder / "r.ragtune", folder, 0.2)
    with ragtune.Client(url) as client:
        shapes = client.workload(job["workload_hash"])["shapes"]
    workload = cli.write("workload.json", {"operator": job["operator"], "shapes": shapes})
    assert cli.run("hash", workload).stdout.strip() == job["workload_hash"]
    assert cli.json("drift", "r.ragtune", "--lengths", cli.write("new.txt", "2\n3\n" * 99), "--probe", 0)["drifted"]
    assert "this is a whole model's" in cli.run("explain", "r.ragtune", status=2).stderr
    assert cli.json("check", "r.ragtune", "--threshold", 100_000)["passed"]


@pytest.mark.full
def test_bad_input_is_refused_before_any_service_starts(cli):
    folder = write_model(cli.folder / "model", layers=1)
    for arguments, message in [
        (["absent.onnx"], "there is no file or folder 'absent.onnx'"),
        ([folder, "--lengths", cli.write("bad.txt", "3\n-1\n")], "bad.txt"),
        ([folder, "--backend", "fpga"], "an FPGA computes in int8"),
        ([folder, "--calibration", "bad.txt"], "add --precision int8"),
        ([folder, "--dump-passes", "bad.txt"], "cannot write the passes into bad.txt"),
    ]:
        assert message in cli.run("model", *arguments, status=2).stderr
    assert not cli.home.exists()


@pytest.mark.full
def test_a_model_runs_on_one_design_of_a_simulated_fpga(cli):
    write_onnx(cli.folder / "model.onnx", layers=1)
    options = ("--precision", "int8", "--backend", "fpga:xc7z010", "--trials", 2, "--fix", "columns=4")
    lengths = ("--lengths", cli.write("lengths.txt", "3\n12\n"), "--batch-size", 4, "--strategy", "random")
    out = cli.run("model", "model.onnx", *options, *lengths, "--out", "m.ragtune").stdout
    assert all("simulated" in line for line in out.splitlines() if "a batch" in line or " linear" in line)
    model = ragtune.load(cli.folder / "m.ragtune")
    ids, offsets = np.arange(2, 32), np.array([0, 7, 30])
    expected = evaluate(
        run_passes(import_path(cli.folder / "model.onnx").graph, until="prune"), {"input_ids": ids}, offsets
    )
    np.testing.assert_allclose(model(input_ids=ids, offsets=offsets), expected["last_hidden_state"], atol=0.2)
    [device] = model.accelerators
    assert device.cycles > 0 and not cli.processes()
