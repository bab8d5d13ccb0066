"""Running the kit's commands against one clock. Whatever a command does, the next one gets its turn."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_GRACE_SECONDS = 5.0
"""After Ctrl-C, on which a job keeps its best so far."""


@dataclass(frozen=True)
class Outcome:
    name: str
    seconds: float
    problem: str | None
    output: str
    errors: str = ""


class Clock:
    """A step gets its share of the time that is left, so what one spares goes to the others."""

    def __init__(self, seconds: float, shares: float) -> None:
        self._end, self._shares = time.monotonic() + seconds, shares

    def take(self, share: float) -> float:
        seconds = max(self._end - time.monotonic(), 0) * share / max(self._shares, share)
        self._shares -= share
        return seconds


def run_step(
    name: str, arguments: Sequence[object], seconds: float, folder: Path, environment: Mapping[str, str]
) -> Outcome:
    """`python -m ARGUMENTS`, with all its children ended within these seconds."""
    started, stem, problem = time.monotonic(), folder / re.sub(r"\W+", "-", name), None
    if seconds <= _GRACE_SECONDS:
        return Outcome(name, 0.0, "no time was left for it", "")
    command = [sys.executable, "-P", "-m", *map(str, arguments)]
    with stem.with_suffix(".out").open("w+") as out, stem.with_suffix(".err").open("w+") as errors:
        options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": errors, "start_new_session": True}
        process = subprocess.Popen(command, cwd=folder, env=os.environ | dict(environment), **options)
        try:
            process.wait(seconds - _GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            problem = f"it was stopped after {seconds:.0f} s"
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
    output, said = (stem.with_suffix(suffix).read_text(errors="replace") for suffix in (".out", ".err"))
    if status and not problem:
        problem = (said.strip() or output.strip()).rpartition("\n")[2][:300] or f"it ended with status {status}"
    outcome = Outcome(name, time.monotonic() - started, problem, output, said)
    print(f"{name}: {problem or 'done'} ({outcome.seconds:.0f} s)", file=sys.stderr, flush=True)
    return outcome
