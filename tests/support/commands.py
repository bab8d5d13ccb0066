"""Running `ragtune` as a user does."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil


class CommandLine:
    """The installed `ragtune`, with a home of its own, in a folder whose files must not shadow our packages."""

    def __init__(self, root):
        self.folder, self.home = root / "my work", root / "ragtune home"
        self.folder.mkdir()
        for name in ("db", "measure", "service", "tuner", "wire", "workers"):
            (self.folder / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
        self.program = [Path(sys.executable).with_name("ragtune")]
        self.started = []

    def start(self, *arguments, **environment):
        command = [*self.program, *map(str, arguments)]
        environment = {**os.environ, "RAGTUNE_HOME": str(self.home), **environment}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.started.append(subprocess.Popen(command, cwd=self.folder, env=environment, process_group=0, **pipes))
        return self.started[-1]

    def run(self, *arguments, status=0, **environment):
        return self.finish(self.start(*arguments, **environment), status)

    def finish(self, process, status=0):
        out, err = process.communicate(timeout=600)
        assert process.returncode == status, err
        assert "Traceback" not in err
        return subprocess.CompletedProcess(process.args, status, out, err)

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def write(self, name, value):
        (self.folder / name).write_text(value if isinstance(value, str) else json.dumps(value))
        return name

    def serve(self, *arguments, **environment):
        """Start `ragtune serve`, and return the process and its URL."""
        process = self.start("serve", "--port", 0, *arguments, **environment)
        line = next(line for line in process.stderr if "serving at" in line)
        return process, line.split("serving at ")[1].split()[0]

    def processes(self):
        """Whatever still runs under this home."""
        everything = psutil.process_iter(["environ"])
        return [one for one in everything if (one.info["environ"] or {}).get("RAGTUNE_HOME") == str(self.home)]


@contextlib.contextmanager
def command_line(root):
    commands = CommandLine(root)
    try:
        yield commands
    finally:
        for process in commands.started:
            with process:
                process.kill()
