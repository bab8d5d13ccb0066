"""What a page needs to write the lines that call a bundle."""

from typing import Any

from sqlalchemy.orm import Session

from db import blobs
from db.models import Trial
from service.policies import job_policy


def call_of(session: Session, trial: Trial) -> dict[str, Any] | None:
    """None if the binary is lost. The rest of the page is then needed to serve another."""
    if not blobs.has(session, trial.bundle_digest):
        return None
    return job_policy(trial.task.workload.operator).usage(blobs.get(session, trial.bundle_digest))
