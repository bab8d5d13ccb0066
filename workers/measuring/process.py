"""Start a child, watch its time and memory while it answers a request, and kill it."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal

import psutil

from tuner.trial import Failure, FailureStatus
from workers.measuring.messages import BundleFailure, Interrupted, Step

Role = Literal["build", "run", "whole", "peer"]
"""It builds bundles, runs kernels, runs whole models, or times a kernel beside another library."""

_COMMAND = (sys.executable, "-P", "-m", "workers.measuring.child")
_POLL_SECONDS = 0.1
_START = Step("starting", 300.0)
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    # The check's temporary arrays then reuse their pages, instead of faulting in new ones each time.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


class Child:
    def __init__(self, role: Role, environment: Mapping[str, str] | None = None, preloaded: Sequence[str] = ()) -> None:
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`kill` closes it)
        with theirs, open(lifeline, "rb"):
            self._process = subprocess.Popen(
                [*_COMMAND, role, str(theirs.fileno()), str(lifeline), *preloaded],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=(theirs.fileno(), lifeline),
                env=environment or os.environ | _ENVIRONMENT,
                start_new_session=True,  # A terminal's Ctrl-C is for the worker to handle.
            )
        self._connection = Connection(ours.detach())
        self._monitor = psutil.Process(self._process.pid)
        self.requests = 0

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def resident_bytes(self) -> int:
        try:
            return int(self._monitor.memory_info().rss)
        except psutil.Error:
            return 0

    @property
    def was_killed(self) -> bool:
        """By a person or the system. A faulty kernel dies of other signals."""
        return self._process.poll() == -signal.SIGKILL

    def ask(
        self, request: object, memory_bytes: int, interrupted: threading.Event, on_wait: Callable[[str], None]
    ) -> Any:
        """The child's answer, or a `BundleFailure` if it failed, died or passed a limit. Then it should be killed."""
        self.requests += 1
        step, started = _START, time.monotonic()
        heard = watched = started

        def failed(status: FailureStatus, detail: str) -> BundleFailure:
            return BundleFailure(Failure(status, detail, {"failed": time.monotonic() - started}), step.bundle)

        try:
            self._connection.send(request)
            while not interrupted.is_set():
                if self._connection.poll(_POLL_SECONDS):
                    message = self._connection.recv()
                    if isinstance(message, Failure):
                        return failed(message.status, message.detail)
                    if not isinstance(message, Step):
                        return message
                    step, heard = message, time.monotonic()
                    on_wait(step.waiting_for)
                elif time.monotonic() - heard > step.seconds:
                    return failed("timeout", f"it was still {step.doing} after {step.seconds:.0f} s")
                if time.monotonic() - watched >= _POLL_SECONDS:
                    watched = time.monotonic()
                    if self.resident_bytes() > memory_bytes:
                        limit = f"{memory_bytes / 2**30:.1f} GiB"
                        return failed("crash", f"it passed the memory limit of {limit} while {step.doing}")
        except (EOFError, OSError):
            return failed("crash", f"{self._ending()} while {step.doing}{self._last_words()}")
        raise Interrupted("measuring was interrupted")

    def kill(self) -> None:
        if self._process.returncode is None:  # Once it is reaped, its id may be another's.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._output.close()
        os.close(self._lifeline)

    def _ending(self) -> str:
        try:
            status = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "it stopped answering"
        if status >= 0:
            return f"it exited with status {status}"
        return f"it died of {next((each.name for each in signal.Signals if each == -status), f'signal {-status}')}"

    def _last_words(self) -> str:
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - 1000, 0))
        words = self._output.read().decode(errors="replace").replace("\0", "").strip()
        return f": {words}" if words else ""
