"""A job that a command submits to its own stack ends with that command, even if the command is killed.

From before it submits, the command holds a lock on a file named after the job's idempotency key. Any stack in the home
cancels a job whose file is free, which keeps its best so far, and does not spend another command's time on it.
"""

from __future__ import annotations

import fcntl
import uuid
from contextlib import suppress
from typing import IO

from sqlalchemy import select

from db import jobs
from db.engine import AWAY
from db.models import Job
from service.context import Service
from service.jobs import ending


class Watch:
    def __init__(self, service: Service) -> None:
        self._service, self._folder = service, service.settings.folder("watched")
        self._held: list[IO[bytes]] = []

    def __bool__(self) -> bool:
        return bool(self._held)

    def new_key(self) -> str:
        """The idempotency key to submit a watched job under."""
        path = self._folder / f"{uuid.uuid4().hex}.new"
        self._held.append(path.open("wb"))
        fcntl.flock(self._held[-1], fcntl.LOCK_EX)
        return path.rename(path.with_suffix(".job")).stem

    def cancel_abandoned(self) -> None:
        """If the database cannot be written now, a later call does it."""
        for path in self._folder.glob("*.job"):
            with suppress(BlockingIOError, FileNotFoundError, *AWAY), path.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                named = (Job.idempotency_key == path.stem) | (Job.id == path.stem)  # Earlier releases used the id.
                with self._service.write() as session:
                    if job_id := session.scalar(select(Job.id).where(named)):
                        ending.cancel(session, jobs.lock(session, job_id))
                path.unlink()

    def close(self) -> None:
        while self._held:
            self._held.pop().close()
        self.cancel_abandoned()
