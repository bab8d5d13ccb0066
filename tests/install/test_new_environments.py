"""What a user gets, with the versions that pip picks from the index and nothing of the development install."""

import json
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from commands import command_line
from cpus import bundle, operator
from environments import install_afresh, wheel_of
from hosting import hosted
from manual import ROOT, steps
from models import write_model
from packaging.requirements import Requirement
from reader import Reader, write_checkout

TEXTS, PAIRS = ["The cat sat. ", "", "Café 東京"], [("the cat?", "A cat sat.")]
PROGRAM = f"""
import json
import numpy as np
import ragtune

v = np.arange(24, dtype=np.float32).reshape(3, 1, 8)
out = ragtune.load("a.ragtune")(q=np.zeros_like(v), k=v, v=v, offsets=[0, 2, 3])
ragtune.Client("http://127.0.0.1:8000").close()
workload = {{"operator": {{"kind": "layer_norm", "features": 8}}, "shapes": {{"lengths": [1]}}}}
found = [out[:, 0, 0], ragtune.load("embed.ragtune").embed({TEXTS}), ragtune.load("score.ragtune").score({PAIRS})]
print(json.dumps([ragtune.Workload.parse(workload).hash, *(values.tolist() for values in found)]))
"""


@pytest.mark.full
def test_the_readme_can_be_followed_from_a_wheel_with_no_extras(checkout, tmp_path):
    programs = install_afresh(tmp_path / "environment", wheel_of(checkout, tmp_path))
    assert not [name for name in ("torch", "transformers") if list(programs.parent.glob(f"lib/*/*/{name}"))]
    write_checkout(folder := tmp_path / "work")
    to_follow = [step for step in steps("README") if step.is_run and "ragtune.integrations" not in step.text]
    assert [step.language for step in to_follow].count("python") == 2
    with Reader(folder, tmp_path / "home", INSTALLED_RAGTUNE=str(programs / "ragtune")) as reader:
        for step in to_follow:
            reader.follow(step)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    with command_line(tmp_path_factory.mktemp("bundles")) as cli:
        for name, labels in (("embed", 0), ("score", 1)):
            model = write_model(cli.folder / name, "xlm-roberta", labels=labels, layers=1)
            cli.run(
                "model", model, "--lengths", cli.write("n.txt", "3\n12\n"), "--trials", 0, "--out", f"{name}.ragtune"
            )
    (cli.folder / "a.ragtune").write_bytes(bundle(operator(kind="attention", heads=1, head_dim=8)))
    return cli.folder


def output_of(python, folder):
    return json.loads(subprocess.check_output([python, "-P", "-c", PROGRAM], cwd=folder, env={"PATH": ""}))


def assert_as_here(programs, bundles):
    (digest, *found), (own_digest, *wanted) = (output_of(one, bundles) for one in (programs / "python", sys.executable))
    assert digest == own_digest
    for theirs, ours in zip(found, wanted, strict=True):
        np.testing.assert_allclose(theirs, ours, atol=1e-6)
    with hosted(bundles / "embed.ragtune", python=programs / "python") as host:
        np.testing.assert_allclose(host.post("/embed", inputs=TEXTS), wanted[1], atol=1e-6)
        host.process.terminate()
        assert host.process.wait(60) == 0


@pytest.mark.full
def test_the_light_runtime_works_at_its_lowest_versions(checkout, bundles, tmp_path):
    project = tomllib.loads((ROOT / "sdk/pyproject.toml").read_text())["project"]
    declared = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["host"]])
    lowest = [f"{one.name}=={bound.version}" for one in declared for bound in one.specifier if bound.operator == ">="]
    assert_as_here(install_afresh(tmp_path / "environment", wheel_of(checkout / "sdk", tmp_path), *lowest), bundles)


@pytest.mark.full
def test_the_light_runtime_works_on_conda_forges_newest_python(checkout, bundles, tmp_path):
    micromamba = shutil.which("micromamba") or pytest.fail("this needs micromamba, to fetch the newest Python")
    subprocess.run([micromamba, "create", "-qy", "-p", tmp_path / "conda", "-c", "conda-forge", "python"], check=True)
    wheel, python = wheel_of(checkout / "sdk", tmp_path), tmp_path / "conda/bin/python"
    assert_as_here(install_afresh(tmp_path / "environment", f"{wheel}[host]", python=python), bundles)
