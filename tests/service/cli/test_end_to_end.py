"""The real command, processes, compiler and kernels."""

import json
import os
import signal

import numpy as np
import pytest

import ragtune

OPERATOR = {"kind": "linear", "in_features": 24, "out_features": 40, "bias": True, "activation": "relu"}
WORKLOAD = {"operator": OPERATOR, "shapes": {"batch_size": 4, "lengths": [0, 3, 17, 30]}}


def assert_right(bundle):
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.standard_normal(shape, np.float32) for shape in ((50, 24), (40, 24), 40))
    out = ragtune.load(bundle).bind(weight=weight, bias=bias)(x=x, offsets=[0, 0, 7, 50])
    np.testing.assert_allclose(out, np.maximum(x.astype(float) @ weight.T + bias, 0), atol=1e-4)


def read_until_trials_are_done(process):
    assert any("trials; best" in line and not line.startswith(("0", "1 ")) for line in process.stderr)


def test_tune_gives_a_bundle_and_the_lines_that_use_it(cli):
    source = cli.write("w.json", {"operator": OPERATOR}), "--lengths", cli.write("lengths.txt", "0\n3\n17\n30\n")
    printed = cli.run("tune", *source, "--trials", 3, "--out", "a.ragtune").stdout
    assert not cli.processes()
    assert_right(cli.folder / "a.ragtune")
    assert printed.index("over padding") < printed.index("share of peak") < printed.index("over the default schedule")
    assert printed.splitlines()[-3:] == [
        "import ragtune",
        "kernel = ragtune.load('a.ragtune').bind(weight=weight, bias=bias)",
        "out = kernel(x=x, offsets=offsets)",
    ]

    best = cli.json("best", cli.run("hash", *source).stdout.strip(), "--out", "b.ragtune")
    assert (best["match"], best["timing"]) == ("exact", "measured")
    assert list(best["baselines"]) == ["padded"] and best["baselines"]["padded"] > 0 < best["peak_share"] <= 1
    assert (cli.folder / "a.ragtune").read_bytes() == (cli.folder / "b.ragtune").read_bytes()
    again = cli.json("tune", *source, "--schedule", cli.write("best.json", best))
    assert (again["trials_done"], again["results"][0]["schedule"]) == (1, best["schedule"])


@pytest.mark.full
def test_no_trials_are_needed_to_compare_with_padding_and_the_peers(cli):
    shapes = {"batches": [[2, 2, 2, 2, 2, 2, 2, 200]] * 4}
    path = cli.write("w.json", {"operator": {"kind": "attention", "heads": 2, "head_dim": 16}, "shapes": shapes})
    job = cli.json("tune", path, "--trials", 0, "--compare")
    (result,) = job["results"]
    assert (result["baselines"].keys(), result["not_measured"]) == ({"padded", "onnxruntime", "pytorch"}, {})
    assert 3 < result["baselines"]["padded"] / result["best_seconds"] < 20 and 0 < result["peak_share"] <= 1
    assert "over PyTorch" in cli.run("best", job["workload_hash"]).stdout
    assert not cli.processes()


@pytest.mark.full
def test_ctrl_c_keeps_the_best_so_far(cli):
    process = cli.start("tune", cli.write("w.json", WORKLOAD), "--seconds", 3000, "--out", "a.ragtune", "--json")
    read_until_trials_are_done(process)
    os.killpg(process.pid, signal.SIGINT)
    job = json.loads(cli.finish(process).stdout)
    assert (job["state"], len(job["results"]), cli.processes()) == ("cancelled", 1, [])
    assert_right(cli.folder / "a.ragtune")


@pytest.mark.full
def test_a_killed_command_leaves_no_process_and_loses_no_trial(cli, until):
    process = cli.start("tune", cli.write("w.json", WORKLOAD), "--seconds", 3000)
    read_until_trials_are_done(process)
    assert len(cli.processes()) >= 3
    process.kill()
    until(lambda: not cli.processes())
    [job] = cli.json("jobs")
    assert (job["state"], job["trials_done"] >= 2) == ("cancelled", True)
    cli.run("best", job["workload_hash"], "--out", "a.ragtune")
    assert_right(cli.folder / "a.ragtune")


@pytest.mark.full
def test_two_commands_share_a_new_home(cli):
    path = cli.write("w.json", WORKLOAD)
    both = [cli.start("tune", path, "--trials", trials, "--json") for trials in (0, 2)]
    assert [json.loads(cli.finish(process).stdout)["trials_done"] for process in both] == [0, 2]
    assert not cli.processes()


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ({"batch_size": 10**6, "lengths": [10**6]}, [], "memory"),
        ({"lengths": [1]}, ["--device", "cuda"], "give --backend cuda"),
    ],
)
@pytest.mark.full
def test_what_the_board_cannot_do_is_bad_input(cli, shapes, options, message):
    assert message in cli.run("tune", cli.write("w.json", {**WORKLOAD, "shapes": shapes}), *options, status=2).stderr
    assert not cli.processes()


@pytest.mark.full
def test_a_served_job_outlives_its_board_and_its_search_process(cli, until, tmp_path):
    server, url = cli.serve("--no-worker", RAGTUNE_LEASE_SECONDS="3")
    with ragtune.Client(url) as client:
        job = client.submit(WORKLOAD, trials=10)
        assert job.waiting_for == "a board to attach"
        first = cli.start("worker", "--server", url, "--name", "first")
        until(lambda: job.refresh().trials_done >= 2)
        first.kill()
        next(one for one in cli.processes() if "service.search_worker" in one.cmdline()).kill()
        second = cli.start("worker", "--server", url, "--name", "second", "--json")
        assert (job.wait(600).state, len({str(trial.schedule) for trial in job.trials()})) == ("succeeded", 10)
        assert {trial.device for trial in job.trials()} == {"first", "second"}
        assert_right(client.download(job.workload_hash, tmp_path / "a.ragtune"))
        second.terminate()
        assert json.loads(cli.finish(second).stdout)["name"] == "second"
        until(lambda: {board.state for board in client.devices()} == {"offline"})
    server.terminate()
    cli.finish(server)
    assert not cli.processes()
