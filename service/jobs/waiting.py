"""What a job is waiting for, in words."""

from __future__ import annotations

from sqlalchemy.orm import Session

from db import devices, rounds
from db.models import Device, Job, Task
from service.jobs.submit import missing_boards
from service.views import state_of


class _Fleet:
    """Read once for a whole page of jobs."""

    def __init__(self, session: Session) -> None:
        self.boards: dict[str, list[Device]] = {}
        for board in session.query(Device):
            self.boards.setdefault(board.device_class, []).append(board)
        self.busy = devices.busy_ids(session)
        self.open_states = rounds.open_states(session)
        self.missing: dict[tuple[str, ...], list[str]] = {}


def waiting_for(session: Session, job: Job) -> str | None:
    """None if the job has ended, or every task of it is being worked on."""
    if job.ended:
        return None
    if "fleet" not in session.info:
        session.info["fleet"] = _Fleet(session)
    fleet: _Fleet = session.info["fleet"]
    if not job.tasks:
        if (asked := tuple(job.devices)) not in fleet.missing:
            fleet.missing[asked] = missing_boards(session, asked)
        names = " and ".join(fleet.missing[asked])
        return f"a board or class named {names} to attach" if names else "a board to attach"
    reasons = (_task_waits_for(fleet, task) for task in job.tasks if not task.ended)
    return "; ".join(filter(None, reasons)) or None


def _task_waits_for(fleet: _Fleet, task: Task) -> str | None:
    if (task.id, "leased") in fleet.open_states:
        return None
    alike = fleet.boards.get(task.device_class, [])
    suited = [board for board in alike if task.device_id in (None, board.id) and board.cpus >= task.threads]
    usable = {board.id for board in suited if board.state == "online" and board.hold is None}
    if usable:
        is_behind = (task.id, "queued") in fleet.open_states and usable <= fleet.busy
        return f"its turn on {task.device_class}" if is_behind else None
    wanted = f"{'its' if task.device_id else 'a'} board of class {task.device_class}"
    if held := [f"{board.name} is {state_of(board, busy=False)}" for board in suited if board.hold]:
        return f"{wanted} to be in service ({', '.join(held[:3])})"
    return f"{wanted} to come online"
