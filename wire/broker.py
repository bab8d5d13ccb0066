"""Celery, set up for messages that only wake a consumer: a lost, late or doubled one can only delay work."""

from __future__ import annotations

import os
import ssl
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from celery import Celery
from celery.loaders.app import AppLoader

from ragtune.errors import InputError

SEARCH_QUEUE = "search"
STEP_TASK = "ragtune.step"
WORK_TASK = "ragtune.work"

_FOLDER_SCHEME = "filesystem://"
_SOCKET_OPTIONS = {
    "socket_timeout": 5,
    "socket_connect_timeout": 5,
    "socket_keepalive": True,
    "health_check_interval": 5,
}
"""A connection that died silently is then noticed in seconds."""


def folder_url(folder: Path) -> str:
    return f"{_FOLDER_SCHEME}{folder.absolute()}"


def is_redis(url: str) -> bool:
    return url.startswith(("redis://", "rediss://"))


def check_url(url: str, setting: str) -> None:
    try:
        parts = urlsplit(url)
        is_whole = parts.hostname and parts.port != 0 and (parts.path.strip("/") or "0").isdecimal()
    except ValueError:
        is_whole = False
    if not (url.startswith(f"{_FOLDER_SCHEME}/") or (is_redis(url) and is_whole)):
        raise InputError(
            f"{setting} must be redis://[:PASSWORD@]HOST[:PORT][/DB], rediss://... or filesystem:///FOLDER"
        )


def board_queue(device_class: str) -> str:
    return f"boards-{device_class}"


def key_prefix(queue: str) -> str:
    """Each queue has Redis keys of its own, so that a login can be held to one."""
    return f"ragtune:{queue}:"


def _tls_options(url: str, ca_file: str | None) -> dict[str, Any]:
    if not url.startswith("rediss://"):
        return {}
    return {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True, "ssl_ca_certs": ca_file}


def redis_client(url: str, ca_file: str | None = None) -> Any:
    from redis import Redis

    return Redis.from_url(url, decode_responses=True, **_SOCKET_OPTIONS, **_tls_options(url, ca_file))


def make_app(url: str, queue: str, ca_file: str | None = None) -> Any:
    # These would override our settings, and belong to some other program of the user's.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        os.environ.pop(name, None)
    # To find a loader by name, Celery puts the current folder on sys.path, and other threads then import from there.
    app = Celery("ragtune", loader=AppLoader, set_as_current=False, fixups=[])
    app.conf.update(
        broker_url=url,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,  # After a restart, Redis refuses a board's login until it is made again.
        broker_connection_max_retries=None,
        accept_content=["json"],
        task_ignore_result=True,
        task_publish_retry=False,
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=1,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    if is_redis(url):
        # Without acknowledgements no message comes back to run twice, and a board needs no right to write.
        options = {"global_keyprefix": key_prefix(queue), "ack_emulation": False, **_SOCKET_OPTIONS}
        app.conf.update(broker_transport_options=options, broker_use_ssl=_tls_options(url, ca_file))
    else:
        app.conf.update(
            broker_url=f"{_FOLDER_SCHEME}localhost",
            broker_transport="wire.folder_transport:Transport",
            broker_transport_options={"folder": url.removeprefix(_FOLDER_SCHEME)},
        )
    return app


class Sender:
    """Any number of threads may share one."""

    def __init__(self, url: str, ca_file: str | None = None) -> None:
        self._url, self._ca_file = url, ca_file
        self._lines: dict[str, tuple[Any, Any]] = {}
        self._lock = threading.Lock()

    def send(self, queue: str, task: str, arguments: Sequence[object] = ()) -> None:
        """It tries once. Celery's pool is not used, as it keys connections by URL and would mix the queues' keys."""
        with self._lock:
            if queue not in self._lines:
                app = make_app(self._url, queue, self._ca_file)
                connection = app.connection_for_write(transport_options={"max_retries": 0})
                self._lines[queue] = app, app.amqp.Producer(connection, auto_declare=False)
            app, producer = self._lines[queue]
            try:
                app.send_task(task, list(arguments), queue=queue, producer=producer)
            except Exception:
                del self._lines[queue]
                producer.connection.collect()
                raise

    def close(self) -> None:
        with self._lock:
            while self._lines:
                self._lines.popitem()[1][1].connection.collect()


def consume(url: str, queue: str, task: str, handler: Callable[..., None], ca_file: str | None = None) -> None:
    """Run a Celery worker in this thread for ever, one message at a time. It installs no signal handlers."""
    app = make_app(url, queue, ca_file)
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
