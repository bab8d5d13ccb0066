"""A user's virtual environment: quickly, with what a distribution declares linked from this one, or really new."""

import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

PACKAGES = ("db", "measure", "sdk/ragtune", "service", "tuner", "wire", "workers")


def wheel_of(project, folder):
    command = [sys.executable, "-P", "-m", "build", "--wheel", "--no-isolation", "-o", folder, project]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    [wheel] = folder.glob("*.whl")
    return wheel


def install_afresh(folder, *requirements, python=sys.executable):
    """pip chooses every version from the index, as it does for a user. Returns the folder of programs."""
    subprocess.run([python, "-m", "venv", folder], check=True)
    command = [folder / "bin/pip", "install", "--quiet", "--no-compile"]
    done = subprocess.run([*command, "--only-binary", ":all:", *requirements], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return folder / "bin"


def link(requirements, folder):
    """Put these distributions, those that they need, and no others in a folder."""
    waiting, seen = [Requirement(text) for text in requirements], set()
    waiting = [each for each in waiting if not each.marker or each.marker.evaluate()]
    while waiting:
        requirement = waiting.pop()
        found = metadata.distribution(requirement.name)
        extras = {extra for extra in ("", *requirement.extras) if (found.name, extra) not in seen}
        if not extras:
            continue
        seen |= {(found.name, extra) for extra in extras}
        for needed in map(Requirement, found.requires or ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
                waiting.append(needed)
        for name in {line.split(",")[0].split("/")[0] for line in found.read_text("RECORD").splitlines()}:
            if name not in ("..", "__pycache__") and not (folder / name).is_symlink():
                (folder / name).symlink_to(found.locate_file(name))


def install(source, requirements, folder):
    """Make an environment and `pip install` a wheel or a URL in it. Returns its folder of programs."""
    venv.create(folder, symlinks=True)
    link(requirements, Path(sysconfig.get_path("purelib", "venv", {"base": folder})))
    (builder := folder / "builder").mkdir()
    link(["setuptools"], builder)
    command = [sys.executable, "-m", "pip", "--isolated", "--python", folder / "bin/python", "install", "--quiet"]
    command += ["--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir", source]
    subprocess.run(["env", f"PYTHONPATH={builder}", *command], check=True)
    return folder / "bin"
