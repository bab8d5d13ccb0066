"""What a kernel's task has already, from this job or an earlier one."""

from __future__ import annotations

from sqlalchemy.orm import Session

from db import bests, blobs
from db.models import Best, Task
from service.models.tasks import is_offloaded


def has_a_result(task: Task) -> bool:
    return all(one and not one.withdrawn for one in (task.best_trial, task.baseline_trial))


def stored_best(session: Session, task: Task) -> Best | None:
    """The best that the kernel may take as it is."""
    best = None if task.knobs else bests.incumbent(session, task)
    if best is None or (is_offloaded(task) and best.reason == "partial"):
        return None
    return best if best.trial.task.control_digest and blobs.has(session, best.trial.bundle_digest) else None
