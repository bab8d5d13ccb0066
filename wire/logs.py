"""Logs go to standard error: as text, or with RAGTUNE_LOG_FORMAT=json as one JSON object a line."""

from __future__ import annotations

import logging
import os

from ragtune.errors import InputError


def start() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_formatter(os.environ.get("RAGTUNE_LOG_FORMAT") or "text"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    for chatty in ("alembic", "celery", "httpx", "kombu", "uvicorn"):
        logging.getLogger(chatty).setLevel(logging.WARNING)


def _formatter(kind: str) -> logging.Formatter:
    if kind == "text":
        return logging.Formatter("%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s")
    if kind != "json":
        raise InputError(f"RAGTUNE_LOG_FORMAT must be text or json, not {kind!r}")
    from pythonjsonlogger.json import JsonFormatter

    names = {"levelname": "level", "name": "logger"}
    return JsonFormatter("%(levelname)s %(name)s %(process)d %(message)s", rename_fields=names, timestamp="time")
