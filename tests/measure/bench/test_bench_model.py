import io
import json
import subprocess
import sys
import zipfile

import pytest
from graphs import model_bundle
from models import import_path, write_model
from padded import write_onnx

from measure.bench.session import BenchSession
from ragtune import Workload
from ragtune.runtime.archive import write_archive
from ragtune.runtime.model_bundle import read_model_manifest

pytestmark = pytest.mark.full


def bench(tmp_path, *originals):
    (tmp_path / "model.ragtune").write_bytes(model_bundle(import_path(write_model(tmp_path / "model")).graph))
    (tmp_path / "lengths.txt").write_text("5\n0\n17\n90\n")
    options = [f"--lengths={tmp_path / 'lengths.txt'}", "--batch-size=6", "--seconds=0", "--json"]
    options += [f"--original={original}" for original in originals]
    command = [sys.executable, "-P", "-m", "service.cli", "bench", tmp_path / "model.ragtune", *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_model_is_timed_beside_its_original(tmp_path):
    done = bench(tmp_path, tmp_path / "model")
    assert done.returncode == 0, done.stderr
    (comparison,) = json.loads(done.stdout)["contests"]
    assert {peer["library"] for peer in comparison["peers"]} == {"pytorch", "ctranslate2"}
    assert "padded" in {peer["layout"] for peer in comparison["peers"]}
    assert all(peer["seconds"] > 0 and peer["difference"] < 1e-4 for peer in comparison["peers"])


def test_another_model_is_not_taken_for_the_original(tmp_path):
    done = bench(tmp_path, write_model(tmp_path / "other", seed=1))
    assert done.returncode == 1 and "is this the original?" in done.stderr


def test_a_bundle_ranks_against_the_peers_of_its_precision_and_above(tmp_path):
    write_onnx(tmp_path / "model.onnx", layers=1)
    graph, ranked = import_path(tmp_path / "model.onnx").graph, {}
    workload = {"lengths": [5, 17], "batch_size": 4}
    for name, asked in {"float32": {}, "quality": {"texts": "0" * 64, "quality": 0.999}}.items():
        (tmp_path / name).write_bytes(with_operator(model_bundle(graph), asked))
    with BenchSession(1) as session:
        for name in ("float32", "quality"):
            paths = [str(tmp_path / name)]
            shaped = Workload(operator=read_model_manifest(paths[0]).operator, shapes=workload)
            [report] = session.bench_model(paths, [str(tmp_path / "model.onnx")], shaped, 0)
            ranked[name] = {peer.library for peer in report.contests[0].peers} - {"openvino_bfloat16"}
    assert ranked["float32"] == {"onnxruntime", "openvino"}
    assert ranked["quality"] == {"onnxruntime", "openvino", "onnxruntime_int8", "openvino_int8"}


def with_operator(bundle, fields):
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    manifest["operator"] |= fields
    return write_archive(members | {"manifest.json": json.dumps(manifest).encode()}, stored=members)
