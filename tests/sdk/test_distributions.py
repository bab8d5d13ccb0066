"""The two wheels, built from a copy of the sources."""

import json
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import ragtune
from ragtune.runtime.target import host_target
from tuner.backends import get_backend

ROOT = Path(__file__).parents[2]
PACKAGES = ("db", "sdk/ragtune", "service", "tuner", "wire", "workers")

PROGRAM = """
import importlib.util, json, sys
import numpy as np
import ragtune

v = np.arange(24, dtype=np.float32).reshape(3, 1, 8)
out = ragtune.load("a.ragtune")(q=np.zeros_like(v), k=v, v=v, offsets=[0, 2, 3])
lazy = "httpx" not in sys.modules
ragtune.Client("http://127.0.0.1:8000").close()
heavy = [name for name in ("tvm", "tvm_ffi", "celery", "sqlalchemy", "service") if importlib.util.find_spec(name)]
print(json.dumps([out[:, 0, 0].tolist(), lazy, heavy]))
"""


@pytest.fixture
def build_wheel(tmp_path):
    copy = tmp_path / "copy"
    for folder in ("sdk", *PACKAGES):
        ignore = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")
        shutil.copytree(ROOT / folder, copy / folder, ignore=ignore, dirs_exist_ok=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)

    def build(folder):
        command = [sys.executable, "-P", "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, copy / folder]
        subprocess.run(command, check=True)
        return next(tmp_path.glob("*.whl"))

    return build


def test_the_light_distribution_runs_a_bundle_in_an_empty_environment(build_wheel, tmp_path):
    workload = ragtune.Workload(operator={"kind": "attention", "heads": 1, "head_dim": 8}, shapes={"lengths": [2]})
    backend, target = get_backend("cpu"), host_target()
    schedule = backend.space(workload.operator, target, 1).default
    (tmp_path / "a.ragtune").write_bytes(backend.build(workload.operator, schedule, target, 1))
    venv.create(tmp_path / "empty")
    python = tmp_path / "empty/bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    subprocess.run([*install, build_wheel("sdk")], check=True)
    printed = subprocess.check_output([python, "-I", "-c", PROGRAM], cwd=tmp_path, env={"PATH": ""})
    assert json.loads(printed) == [[pytest.approx(4), pytest.approx(4), pytest.approx(16)], True, []]


def test_the_whole_distribution_holds_every_source_file(build_wheel, tmp_path):
    sources = {
        path.relative_to((tmp_path / "copy" / package).parent).as_posix()
        for package in PACKAGES
        for path in (tmp_path / "copy" / package).rglob("*")
        if path.is_file()
    }
    with zipfile.ZipFile(build_wheel(".")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources
