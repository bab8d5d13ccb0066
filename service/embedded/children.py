"""A child process that ends with its parent, however the parent ends, and is started again if it dies."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence

import psutil

from ragtune.errors import RagtuneError
from service.settings import Settings
from wire.lifetime import LIFELINE

_LOG_BYTES = 10 << 20
_STOP_SECONDS = 5.0
_DEATHS, _WITHIN_SECONDS = 4, 60.0


class Child:
    def __init__(self, name: str, module: str, arguments: Sequence[str], settings: Settings, token: str = "") -> None:
        self._name = name
        # -P keeps the user's folder, which may hold a db.py or a service.py, off the module path.
        self._command = [sys.executable, "-P", "-m", module, *arguments]
        self._environment = os.environ | settings.to_environment() | {LIFELINE: "1", "RAGTUNE_TOKEN": token}
        self._log = settings.folder("logs") / f"{name}.log"
        self._deaths: list[float] = []
        self._family: list[psutil.Process] = []
        self._process = self._start()

    def keep_alive(self) -> None:
        """Raises RagtuneError if it dies again and again."""
        if self._process.poll() is None:
            return
        self._deaths = [*(at for at in self._deaths if at > time.monotonic() - _WITHIN_SECONDS), time.monotonic()]
        if len(self._deaths) >= _DEATHS:
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("Error: ")
            raise RagtuneError(f"the {self._name} process keeps dying: {last_words} (see {self._log})")
        self.ask_to_stop()
        self._process = self._start()

    def ask_to_stop(self) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._family = psutil.Process(self._process.pid).children(recursive=True)
        if self._process.stdin:
            self._process.stdin.close()

    def stop(self) -> None:
        self.ask_to_stop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()
        for descendant in self._family:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
                give_up = time.monotonic() + _STOP_SECONDS
                while descendant.status() != psutil.STATUS_ZOMBIE and time.monotonic() < give_up:
                    time.sleep(0.01)

    def _start(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(FileNotFoundError):
            if self._log.stat().st_size > _LOG_BYTES:
                self._log.replace(self._log.with_suffix(".log.old"))
        with self._log.open("ab") as log:
            # In a session of its own it does not get the terminal's Ctrl-C, so the job can be cancelled first.
            return subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,
            )
