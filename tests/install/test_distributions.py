"""The two distributions, installed from wheels and from git, and used in a folder whose names clash with ours."""

import json
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import httpx
import pytest
from cpus import bundle, operator
from environments import PACKAGES, install, wheel_of
from models import write_model

ATTENTION = {"kind": "attention", "heads": 1, "head_dim": 8}
SOURCES = ["wheel", pytest.param("git", marks=pytest.mark.full)]

PROGRAM = """
import importlib.util, json, sys
import numpy as np
import db, ragtune, service

v = np.arange(24, dtype=np.float32).reshape(3, 1, 8)
out = ragtune.load("a.ragtune")(q=np.zeros_like(v), k=v, v=v, offsets=[0, 2, 3])
assert np.allclose(out[:, 0, 0], [4, 4, 16])
assert "httpx" not in sys.modules
ragtune.Client("http://127.0.0.1:8000").close()
assert db.OWNER == service.OWNER == "the user" and ragtune.__file__.startswith(sys.prefix)
print(json.dumps([name for name in ("tvm", "celery", "pytest") if importlib.util.find_spec(name)]))
"""


def installed(checkout, project, source, root):
    if source == "git":
        source = f"git+{checkout.as_uri()}" + (f"#subdirectory={project}" if project else "")
    else:
        source = wheel_of(checkout / project, root)
    declared = tomllib.loads((checkout / project / "pyproject.toml").read_text())["project"]["dependencies"]
    return install(source, declared, root / "my environment")


@pytest.fixture(scope="module", params=SOURCES)
def whole(request, checkout, tmp_path_factory):
    return installed(checkout, "", request.param, tmp_path_factory.mktemp("whole"))


@pytest.fixture
def user(cli, whole):
    """The folder has a package of each of our names as well, since a folder without __init__.py is one too."""
    cli.program = [whole / "ragtune"]
    (cli.folder / "workers.py").unlink()
    (cli.folder / "workers").mkdir()
    (cli.folder / "wire").mkdir()
    (cli.folder / "wire.py").rename(cli.folder / "wire/__init__.py")
    cli.write("a.json", {"operator": ATTENTION, "shapes": {"batch_size": 2, "lengths": [2, 9]}})
    return cli


def run_own_program(cli, programs):
    for name in ("db", "service"):
        cli.write(f"{name}.py", "OWNER = 'the user'")
    command = [programs / "python", cli.write("app.py", PROGRAM)]
    return json.loads(subprocess.check_output(command, cwd=cli.folder, env={"PATH": ""}))


@pytest.mark.parametrize("source", SOURCES)
def test_the_light_distribution_runs_a_bundle_without_a_compiler(checkout, source, cli, tmp_path):
    programs = installed(checkout, "sdk", source, tmp_path)
    (cli.folder / "a.ragtune").write_bytes(bundle(operator(**ATTENTION)))
    assert run_own_program(cli, programs) == []
    cli.program = [programs / "python", "-m", "ragtune"]
    assert "ragtune-runtime has no command line" in cli.run("--help", status=1).stderr
    cli.program = [programs / "python", "-m", "ragtune.host"]
    assert "pip install 'ragtune-runtime[host]'" in cli.run("a.ragtune", status=1).stderr
    export = "from ragtune.integrations.c import export; export('a.ragtune', 'in c')"
    subprocess.run([programs / "python", "-c", export], cwd=cli.folder, check=True)
    subprocess.run("make -s && ./example", shell=True, cwd=cli.folder / "in c", check=True)


def test_the_whole_distribution_holds_every_source_file(checkout, whole):
    listed = subprocess.check_output(["git", "-C", checkout, "ls-files", *PACKAGES], text=True).splitlines()
    [found] = metadata.distributions(name="ragtune", path=[str(next(whole.parent.glob("lib/*/site-packages")))])
    files = {str(file) for file in found.files if not re.match(r"\.\.|ragtune-", str(file))}
    assert files == {name.removeprefix("sdk/") for name in listed}
    ignored = ["git", "-C", checkout, "ls-files", "--others", *PACKAGES, ":!*__pycache__*"]
    assert not subprocess.check_output(ignored)


@pytest.mark.parametrize("path", ["", ".", "/nowhere:"])
@pytest.mark.parametrize("module", [False, True])
def test_the_command_starts_however_the_folder_gets_on_the_path(user, whole, module, path):
    user.program = [whole / "python", "-m", "ragtune"] if module else user.program
    assert re.fullmatch(r"[0-9a-f]{64}\n", user.run("hash", "a.json", PYTHONPATH=path).stdout)


@pytest.mark.full
def test_a_job_runs_and_shows_on_the_dashboard(user, whole):
    server, url = user.serve(PYTHONPATH=".")
    done = user.run("tune", "a.json", "--trials", 2, "--out", "a.ragtune", "--server", url, "--json")
    job = json.loads(done.stdout)
    assert (job["state"], job["trials_done"]) == ("succeeded", 2)
    with httpx.Client(base_url=url, trust_env=False) as http:
        page = http.get(f"/jobs/{job['id']}").raise_for_status().text
        assets = re.findall(r'(?:src|href)="(/[^"]+)"', page)
        assert assets and all(http.get(asset).status_code == 200 for asset in assets)
        assert http.get(f"/v1/dashboard/jobs/{job['id']}").status_code == 200
    server.terminate()
    user.finish(server)
    user.run("check", "a.ragtune", PYTHONPATH=".")
    assert not user.processes()
    assert run_own_program(user, whole) == ["tvm", "celery"]


@pytest.mark.full
@pytest.mark.parametrize("whole", ["wheel"], indirect=True)
def test_no_process_of_a_model_s_job_imports_from_the_current_folder(user):
    """Nor does it need PyTorch, which the distribution does not ask for."""
    write_model(user.folder / "my model", layers=1)
    for name in {*sys.stdlib_module_names, *metadata.packages_distributions(), "celeryconfig", "sitecustomize"}:
        if name.isidentifier():
            user.write(f"{name}.py", "open(__file__ + '.imported', 'w')")
    user.run("model", "my model", "--lengths", user.write("n.txt", "3\n12\n"), "--trials", 2, "--out", "m.ragtune")
    user.run("doctor")
    assert zipfile.is_zipfile(user.folder / "m.ragtune")
    assert not list(user.folder.glob("*.imported")) and not user.processes()
