import json
import subprocess
import sys

import pytest
from graphs import model_bundle
from models import import_path, write_model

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
    assert "padded" in {peer["layout"] for peer in comparison["peers"]}
    assert all(peer["seconds"] > 0 and peer["difference"] < 1e-4 for peer in comparison["peers"])


def test_another_model_is_not_taken_for_the_original(tmp_path):
    done = bench(tmp_path, write_model(tmp_path / "other", seed=1))
    assert done.returncode == 1 and "is this the original?" in done.stderr
