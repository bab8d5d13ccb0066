"""What a task's schedules are shown against."""

from typing import Any

from sqlalchemy.orm import Session

from db import analysis
from db.models import Task
from service.jobs.spaces import is_stale
from service.policies import task_policy


def default_and_help(session: Session, task: Task) -> tuple[dict[str, Any], dict[str, str]]:
    """The default that its trials were timed against, and what each knob means.

    Another code generator had another default, which is known only until the trials are pruned.
    """
    default, helps = task_policy(task).default_and_help(task)
    if is_stale(task):
        default = analysis.default_schedule(session, task) or {}
    return default, helps
