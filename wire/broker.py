"""Celery, set up for messages that only wake a consumer: a lost, late or doubled one can only delay work."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from celery import Celery

SEARCH_QUEUE = "search"
STEP_TASK = "ragtune.step"
WORK_TASK = "ragtune.work"

_FOLDER_SCHEME = "filesystem://"


def folder_url(folder: Path) -> str:
    return f"{_FOLDER_SCHEME}{folder.absolute()}"


def board_queue(device_class: str) -> str:
    return f"boards-{device_class}"


def make_app(url: str) -> Any:
    # These would override our settings, and belong to some other program of the user's.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    app = Celery("ragtune", set_as_current=False, fixups=[])
    app.conf.update(
        broker_url=url,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        accept_content=["json"],
        task_ignore_result=True,
        task_publish_retry=False,
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=1,
    )
    if url.startswith(_FOLDER_SCHEME):
        app.conf.update(
            broker_url=f"{_FOLDER_SCHEME}localhost",
            broker_transport="wire.folder_transport:Transport",
            broker_transport_options={"folder": url.removeprefix(_FOLDER_SCHEME)},
        )
    return app


def consume(url: str, queue: str, task: str, handler: Callable[..., None]) -> None:
    """Run a Celery worker in this thread for ever, one message at a time. It installs no signal handlers."""
    app = make_app(url)
    app.task(name=task, shared=False)(handler)
    app.set_current()
    app.WorkController(
        hostname=f"{queue}@{os.getpid()}",
        queues=[queue],
        pool="solo",
        concurrency=1,
        without_gossip=True,
        without_heartbeat=True,
        without_mingle=True,
    ).start()
