"""Running a file of tests in a process of its own, since PyTorch must not share one with TVM."""

import os
import subprocess
import sys


def run_tests(path, folder, marks=""):
    """They find their bundles in the folder that BUNDLES names."""
    options = ["-q", "--noconftest", "--show-capture=no", "--tb=short", "-p", "no:cacheprovider", "-m", marks]
    environment = os.environ | {"BUNDLES": str(folder), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    command = [sys.executable, "-P", "-m", "pytest", *options, path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
