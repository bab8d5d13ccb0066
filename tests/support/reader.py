"""Following a page of the manual as its reader would: every step in order, in one shell and one Python.

Only these differ from the page: budgets are small, no speed is required, a tiny model stands in for the hub's, and
every address is a private one on loopback.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import venv
from contextlib import ExitStack
from pathlib import Path

from manual import ROOT, patched
from models import write_model

from benchmarks.fleet.servers import free_port, wait_for

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SERVICE = "https://tuning.example:8443"
_SECONDS = 600
_READY = {"serve": "is serving at", "host": "is serving at", "search": "is ready", "worker": "is attached to"}
"""The commands that run until they are stopped, and what each logs once it has started."""

# Of an option that is given twice, the last counts.
_SMALL_BUDGETS = """#!/bin/sh
case $1 in
    tune | model) set -- "$@" --trials "${TRIALS:-0}" --batch-size 2;;
    hash) set -- "$@" --batch-size 2;;
    drift) set -- "$@" --probe 1 --trials 1;;
    bench) set -- "$@" --seconds 0.1;;
    check) set -- "$@" --threshold 100000;;
    candidates) set -- "$@" --count 1;;
esac
exec "$INSTALLED_RAGTUNE" "$@"
"""
_INTERPRETER = """
import json, sys
names = {"__name__": "__main__"}
for block in sys.stdin:
    exec(json.loads(block), names)
    print("\\nthe block is done", flush=True)
"""


def write_checkout(folder):
    """What the examples need of an installed checkout, and the files that the manual leaves to its reader."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    venv.create(folder / ".venv")
    (folder / ".venv/installed").touch()
    (folder / ".venv/bin/ragtune").write_text(_SMALL_BUDGETS)
    (folder / ".venv/bin/ragtune").chmod(0o755)
    write_model(folder / MODEL, layers=1, longest=128)  # A folder comes before the hub's model of that name.
    (folder / "samples.txt").write_text("The cat sat.\nA longer sentence, with a comma in it.\n" * 8)


class Reader(ExitStack):
    def __init__(self, folder, home, **variables):
        super().__init__()
        self.folder, self._python, self._servers = folder, None, []
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
        self.environment |= {
            "PATH": f"{folder / '.venv/bin'}{os.pathsep}{os.environ['PATH']}",
            "INSTALLED_RAGTUNE": str(Path(sys.executable).with_name("ragtune")),
            "RAGTUNE_HOME": str(home),
            "HF_HUB_OFFLINE": "1",
            **variables,
        }
        self._usual_ports, secure_port = {"serve": free_port(), "host": free_port()}, free_port()
        self.stand_ins = {
            "http://127.0.0.1:8000": f"http://127.0.0.1:{self._usual_ports['serve']}",
            "http://127.0.0.1:8080": f"http://127.0.0.1:{self._usual_ports['host']}",
            SERVICE: f"https://127.0.0.1:{secure_port}",
            "--port 8443": f"--port {secure_port}",
            "--host 0.0.0.0": "--host 127.0.0.1",
            "trials=64": "trials=0",
            "., budget: {trials: 16}": "(.shapes.batch_size = 2), budget: {trials: 1}",
        }

    def follow(self, step):
        text = step.text
        for written, ours in self.stand_ins.items():
            text = text.replace(written, ours)
        for address in re.findall(r"\w+://[^\s\"']+", text):
            is_ours = any(f"{address}/".startswith(f"{ours}/") for ours in self.stand_ins.values())
            assert is_ours, f"the test has no server of its own for {address}"
        output = {"sh": self._shell, "python": self._execute, "diff": self._patch}[step.language](text)
        # Numbers, ids and names of devices differ from run to run. Quoted words, such as JSON's fields, do not.
        for words in re.findall(r'"[A-Za-z_][A-Za-z_ .:]*"', step.shown):
            assert words in output, f"{text} did not print {words}:\n{output}"
        for process, log in self._servers:
            assert process.poll() is None, log.read_text()

    def _start(self, *command, **streams):
        process = subprocess.Popen(command, cwd=self.folder, env=self.environment, text=True, **streams)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def _shell(self, line):
        if (found := re.match(r"ragtune (\w+)", line)) and found[1] in _READY:
            usual = self._usual_ports.get(found[1])
            port = f" --port {usual}" if usual and "--port" not in line else ""
            self._leave_running(line + port, _READY[found[1]])
            return ""
        saved = self.folder / ".environment"
        script = f'set -aeu -o pipefail\n{line}\nenv -0 > "$0"'
        process = self._start("bash", "-c", script, saved, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = process.communicate(timeout=_SECONDS)[0]
        assert process.returncode == 0 and "Traceback" not in output, f"{line}\n{output}"
        self.environment = dict(pair.split("=", 1) for pair in saved.read_text().split("\0") if pair)
        return output

    def _leave_running(self, line, ready):
        log = self.folder / f".server-{len(self._servers)}.log"
        with log.open("w") as file:
            process = self._start("bash", "-c", f"exec {line}", stdout=file, stderr=file)
        self.callback(process.wait, 60)
        self.callback(process.send_signal, signal.SIGTERM)
        self._servers.append((process, log))
        wait_for(lambda: ready in log.read_text() or process.poll() is not None, line)

    def _execute(self, block):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        python = Path(self.environment["INSTALLED_RAGTUNE"]).with_name("python")
        self._python = self._python or self._start(python, "-c", _INTERPRETER, **pipes)
        print(json.dumps(block), file=self._python.stdin, flush=True)
        output = ""
        for line in self._python.stdout:
            if line == "the block is done\n":
                return output
            output += line
        raise AssertionError(f"{block}\n{output}")

    def _patch(self, diff):
        """Later commands then run from a copy of the source that has this change and no other."""
        source = self.folder / "source"
        shutil.rmtree(source, ignore_errors=True)
        for package in ("sdk/ragtune", "db", "measure", "service", "tuner", "wire", "workers"):
            shutil.copytree(ROOT / package, source / package)
        for path, text in patched(diff).items():
            (source / path).write_text(text)
        self.environment["PYTHONPATH"] = f"{source}{os.pathsep}{source / 'sdk'}"
