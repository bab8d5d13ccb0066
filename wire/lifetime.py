"""How a consumer process starts logging, and how it ends."""

from __future__ import annotations

import logging
import os
import signal
import threading
from collections.abc import Callable

LIFELINE = "RAGTUNE_LIFELINE"
"""Set by a parent that holds the other end of standard input. The pipe closes however the parent ends."""

_FAREWELL_SECONDS = 3.0


def start_logging() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s")
    for chatty in ("alembic", "celery", "httpx", "kombu", "uvicorn"):
        logging.getLogger(chatty).setLevel(logging.WARNING)


def exit_when_told(farewell: Callable[[], None] = lambda: None) -> None:
    """On a signal or a closed lifeline, run `farewell` and exit, whatever the main thread is busy with.

    Celery would wait out the running task. Nothing is lost by not waiting: SQL is the only truth.
    """

    def leave() -> None:
        thread = threading.Thread(target=farewell, daemon=True)
        thread.start()
        thread.join(_FAREWELL_SECONDS)
        os._exit(0)

    def watch_lifeline() -> None:
        while os.read(0, 1):
            pass
        leave()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: threading.Thread(target=leave, daemon=True).start())
    if os.environ.pop(LIFELINE, None):
        threading.Thread(target=watch_lifeline, daemon=True).start()
