"""The commands that look after schedules in production."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner
from cpus import BACKEND, HOST, inputs, operator, schedule_for

import ragtune
from ragtune.runtime.bundle import Bundle, merge_bundles, read_bundle, write_bundle
from service.cli import main

LINEAR = operator("linear", in_features=64, out_features=64)
WORKLOAD = ragtune.Workload(operator=LINEAR, shapes={"batch_size": 4, "lengths": [3, 5, 9]})


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("service.cli.drift.StopRequest", bool)

    def run(line, status=0):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in line else result.output

    return run


@pytest.fixture(scope="module")
def built():
    return BACKEND.build(LINEAR, schedule_for(LINEAR), HOST, 1)


def save(built, seconds, **more):
    """As the service would give it, with the time that it is said to have had."""
    provenance = {"seconds": seconds, "default_seconds": seconds, "workload_hash": WORKLOAD.hash, **more}
    Path("a.ragtune").write_bytes(merge_bundles([(built, provenance)], WORKLOAD.to_json()))


def test_bests_and_history_from_the_command_line(run, rig, monkeypatch, tmp_path):
    job = rig.tune(rig.board(), 8)
    key, slowest = job.workload_hash, max(job.trials(), key=lambda trial: trial.seconds)
    monkeypatch.setenv("RAGTUNE_SERVER", rig.stack.url)
    assert run(f"promote {key} --trial {slowest.id} --json")["schedule"] == slowest.schedule
    assert "by local" in run(f"rollback {key} --pin --note slower")
    assert "unpin it first" in run(f"promote {key} --trial {slowest.id}", 1)
    run(f"unpin {key}")
    run(f"pin {key} --job {job.id}")
    assert [line.split()[2] for line in run(f"bests {key}").splitlines()[1:]] == [
        "pin",
        "unpin",
        "rollback",
        "promote",
        "final",
    ]
    run("export --out all.jsonl.gz")
    assert len(list(csv.DictReader(run("export --format csv").splitlines()))) == 8
    assert "takes an age" in run("prune --older-than soon", 2)
    assert "would delete 0 trials" in run("prune --older-than 2w --dry-run")
    assert run("prune --older-than 0 --json")["trials"] > 0

    monkeypatch.delenv("RAGTUNE_SERVER")
    monkeypatch.setenv("RAGTUNE_HOME", str(tmp_path / "elsewhere"))
    assert run("import all.jsonl.gz --json")["bests"] == 5
    assert "added nothing" in run("import all.jsonl.gz")
    assert "exact, pinned" in run(f"best {key}")


@pytest.mark.full
def test_check_passes_a_good_bundle_and_fails_a_slowed_one(run, built):
    save(built, seconds=10.0)
    report = run("check a.ragtune --json")
    assert (report["passed"], report["against"], report["libraries"][0]["status"]) == (True, "recorded", "ok")
    save(built, seconds=1e-9)
    assert "slower than the time recorded" in run("check a.ragtune --threshold 50%", 1)


@pytest.mark.full
def test_check_holds_a_bundle_to_its_recorded_time_only_where_that_applies(run, built):
    save(built, seconds=10.0, default_seconds=10_000.0)
    assert "has slowed" in run("check a.ragtune --against speedup", 1)
    save(built, seconds=1e-9)
    for option, expected in (("", 2e-9), ("--strict", 1e-9)):
        assert run(f"check a.ragtune --threshold 1e9 {option} --json")["expected_seconds"] == pytest.approx(expected)
    assert run("check a.ragtune --batch-size 2 --threshold 900 --json")["against"] == "default"


def test_check_fails_a_library_that_computes_something_else(run, built):
    relu = operator("linear", in_features=64, out_features=64, activation="relu")
    wrong = read_bundle(BACKEND.build(relu, schedule_for(relu), HOST, 1))
    save(write_bundle(Bundle(wrong.manifest.model_copy(update={"operator": LINEAR}), wrong.binaries)), seconds=10.0)
    report = run("check a.ragtune --json", 1)
    assert (report["passed"], report["correct"], report["libraries"][0]["status"]) == (False, False, "wrong_result")


def test_bad_input_is_refused_before_anything_runs(run, built):
    save(built, seconds=1.0, timing="emulated")
    Path("cut.ragtune").write_bytes(built[:-40])
    refusals = {
        "check cut.ragtune": "cut off",
        "check a.ragtune --threshold nan": "takes a percentage",
        "check a.ragtune --against recorded": "its recorded time is emulated",
        "drift a.ragtune": "--lengths FILE",
        "drift a.ragtune --lengths none.txt": "cannot read none.txt",
        "drift a.ragtune --lengths none.txt --out b.ragtune": "add --retune",
    }
    for line, message in refusals.items():
        assert message in run(line, 2)


@pytest.mark.full
def test_drift_measures_the_gain_and_retunes_only_if_it_is_enough(run, rig, until):
    board = rig.board()
    old = rig.tune(board, 6)
    in_use = old.results[0].schedule
    board.relative = lambda order: 0.6 if order.schedule == in_use else 0.4
    Path("seen.txt").write_text("900\n" * 50)

    def drift(min_gain):
        line = f"drift {old.workload_hash} --lengths seen.txt --probe 4 --retune --min-gain {min_gain} --json"
        with ThreadPoolExecutor() as pool:
            report = pool.submit(run, f"{line} --server {rig.stack.url}")
            until(lambda: rig.work(board) or report.done())
            return report.result()

    refused, started = drift(51), drift(49)
    assert (refused["probe"]["gain"], refused["job"]) == (pytest.approx(50), None)
    assert refused["probe"]["schedule"] != in_use
    assert rig.client.job(started["job"]["id"]).workload_hash == started["workload_hash"] != old.workload_hash
    assert rig.client.best(old.workload_hash).schedule == in_use


@pytest.mark.full
def test_a_kernel_s_record_leads_to_a_retune(cli):
    built = merge_bundles([(BACKEND.build(LINEAR, schedule_for(LINEAR, seed=1), HOST, 2), {})], WORKLOAD.to_json())
    (cli.folder / "old.ragtune").write_bytes(built)
    kernel = ragtune.load(built)
    record = kernel.record_lengths()
    for _ in range(20):
        kernel(**inputs(LINEAR, [200, 300, 400, 500]))
    record.save(cli.folder / "seen.json")
    same = cli.write("same.txt", "3\n5\n9\n" * 20)
    assert "have not drifted" in cli.run("drift", "old.ragtune", "--lengths", same, "--probe", 0).stdout

    options = ["--threads", 1, "--probe", 1, "--retune", "--trials", 0, "--out", "new.ragtune"]
    report = cli.json("drift", "old.ragtune", "--lengths", "seen.json", *options)
    assert (report["drifted"], report["distance"], report["lengths"]["offsets"]["seen"]["mean"]) == (True, 1, 350)
    assert report["probe"]["current_seconds"] >= report["probe"]["best_seconds"] > 0
    assert (
        ragtune.Workload.parse(read_bundle(cli.folder / "new.ragtune").manifest.workload).hash
        == report["workload_hash"]
    )
