"""A model that holds a withdrawn kernel is withdrawn too, whichever board checked it."""

from __future__ import annotations

from sqlalchemy.orm import Session

from db import blobs, kernels, withdrawal
from db.models import Task, Trial
from ragtune.runtime.bundle import digest_of
from wire.assembly import read_assembly


def mark(session: Session, whole: Task) -> int:
    """Returns the number of trials withdrawn. It needs the lock."""
    standing = [
        trial
        for trial in kernels.checks_of(session, whole)
        if not trial.withdrawn and blobs.has(session, trial.bundle_digest)
    ]
    tainted = [trial.id for trial in standing if withdrawal.distrusted(session, _binaries(session, trial))]
    return withdrawal.mark_where(session, Trial.id.in_(tainted), whole) if tainted else 0


def _binaries(session: Session, trial: Trial) -> list[str]:
    return [digest_of(kernel) for kernel in read_assembly(blobs.get(session, trial.bundle_digest)).kernels]
