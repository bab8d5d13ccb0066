"""A job that `ragtune tune` watches ends with that command, even if the command is killed.

The command holds a lock on a file named after the job. The next stack to start cancels any job whose file is free,
which keeps its best so far, and does not spend the new command's time on it.
"""

from __future__ import annotations

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from db import jobs
from service.context import Service
from service.jobs import ending


@contextmanager
def watching(service: Service, job_id: str) -> Iterator[None]:
    path = service.settings.folder("watched") / f"{job_id}.new"
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        path = path.rename(path.with_suffix(".job"))
        yield
        path.unlink(missing_ok=True)


def cancel_abandoned(service: Service) -> None:
    for path in service.settings.folder("watched").glob("*.job"):
        with suppress(BlockingIOError, FileNotFoundError), path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with service.write() as session:
                if jobs.get(session, path.stem):
                    ending.cancel(session, jobs.lock(session, path.stem))
            path.unlink()
