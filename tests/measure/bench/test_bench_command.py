import json
import subprocess
import sys

import pytest

from measure.bench.results import Report
from ragtune import Workload
from ragtune.runtime.bundle import Bundle, merge_bundles, read_bundle, write_bundle
from ragtune.runtime.target import host_target
from tuner.backends import get_backend

WORKLOAD = Workload.parse(
    {"operator": {"kind": "attention", "heads": 2, "head_dim": 16}, "shapes": {"batch_size": 6, "lengths": [0, 5, 30]}}
)


def build(operator):
    backend, target = get_backend("cpu"), host_target()
    return backend.build(operator, backend.space(operator, target, 1).default, target, 1)


def bench(*arguments):
    command = [sys.executable, "-P", "-m", "service.cli", "bench", *map(str, arguments), "--seconds", "0"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def library():
    return build(WORKLOAD.operator)


@pytest.fixture
def bundle(library, tmp_path):
    path = tmp_path / "attention.ragtune"
    path.write_bytes(merge_bundles([(library, {})], WORKLOAD.to_json()))
    return path


def test_a_bundle_is_timed_beside_every_layout_and_the_default(bundle, tmp_path):
    (tmp_path / "lengths.csv").write_text("id,tokens\n1,12\n2,0\n3,33\n")
    done = bench(bundle, "--lengths", tmp_path / "lengths.csv", "--column", "tokens", "--json")
    assert done.returncode == 0, done.stderr
    (comparison,) = json.loads(done.stdout)["contests"]
    timed = [peer for peer in comparison["peers"] if peer["seconds"]]
    assert {(peer["library"], peer["layout"]) for peer in timed} == {
        *(("pytorch", layout) for layout in ("padded", "loop", "sorted", "jagged")),
        *(("onnxruntime", layout) for layout in ("padded", "loop", "sorted")),
    }
    assert all(peer["difference"] < 1e-5 for peer in timed)
    best = min(peer["seconds"] for peer in timed if peer["timing"] == "interleaved")
    assert comparison["speedup"] == pytest.approx(best / comparison["seconds"])
    assert comparison["batch_size"] == 6
    text = Report.model_validate_json(done.stdout).text()
    assert "ragtune default schedule" in text
    assert f"{comparison['speedup']:.2f}× as fast as the best peer" in text


@pytest.mark.full
def test_a_bundle_that_computes_something_else_gets_no_speedup(bundle):
    other = read_bundle(build(WORKLOAD.operator.model_copy(update={"causal": True})))
    manifest = other.manifest.model_copy(update={"operator": WORKLOAD.operator, "workload": WORKLOAD.to_json()})
    bundle.write_bytes(write_bundle(Bundle(manifest, other.binaries)))
    done = bench(bundle)
    assert (done.returncode, done.stdout) == (1, "")
    assert "no peer agrees with the bundle" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch-size", "1,x"], "--batch-size"),
        (["--threads", "9999"], "CPUs to use"),
        (["--column", "tokens"], "--column needs --lengths"),
        (["--lengths", "missing.txt"], "missing.txt"),
    ],
)
def test_bad_input_is_named(bundle, flags, message):
    done = bench(bundle, *flags)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_bundle_without_a_workload_needs_lengths(bundle, library):
    bundle.write_bytes(library)
    assert "give --lengths" in bench(bundle).stderr


@pytest.mark.full
def test_several_results_a_scalar_a_named_size_and_a_write_in_place_are_compared(tmp_path):
    operator = {
        "kind": "expression",
        "dims": {"j": "offsets", "n": {"typical": 40}},
        "inputs": {"x": ["j"], "slot": {"dims": ["j"], "index_into": "n", "skip": -1}, "scale": []},
        "compute": ["cache[slot[j]] = scale * x[j]", "place[b] = argmax(j, x[j])"],
        "outputs": ["cache", "place"],
    }
    workload = Workload.parse({"operator": operator, "shapes": {"batch_size": 6, "lengths": [0, 5, 30]}})
    path = tmp_path / "write.ragtune"
    path.write_bytes(merge_bundles([(build(workload.operator), {})], workload.to_json()))
    done = bench(path, "--json")
    assert done.returncode == 0, done.stderr
    (peer,) = json.loads(done.stdout)["contests"][0]["peers"]
    assert peer["seconds"] and peer["difference"] < 1e-6
