"""What a job is waiting for, in words."""

from __future__ import annotations

from sqlalchemy.orm import Session

from db import devices, rounds
from db.models import Job, Task
from service.jobs.submit import missing_boards


def waiting_for(session: Session, job: Job) -> str | None:
    """None if the job has ended, or every task of it is being worked on."""
    if job.ended:
        return None
    if not job.tasks:
        names = " and ".join(missing_boards(session, job))
        return f"a board or class named {names} to attach" if names else "a board to attach"
    reasons = (_task_waits_for(session, task) for task in job.tasks if not task.ended)
    return "; ".join(filter(None, reasons)) or None


def _task_waits_for(session: Session, task: Task) -> str | None:
    states = {round_.state for round_ in rounds.open_of(session, task)}
    if "leased" in states:
        return None
    online = devices.online(session, task.device_class)
    suited = {board.id for board in online if task.device_id in (None, board.id) and board.cpus >= task.threads}
    if not suited:
        board = "its board" if task.device_id else "a board"
        return f"{board} of class {task.device_class} to come online"
    if states and suited <= devices.busy_ids(session):
        return f"its turn on {task.device_class}"
    return None
