"""What a job is waiting for, in words."""

from __future__ import annotations

from sqlalchemy.orm import Session

from db import devices, rounds
from db.clock import now
from db.models import Device, Job, Task
from service.jobs.placement import missing_boards
from service.policies import job_policy
from service.views import hold_of, state_of

SLOW_STEP_SECONDS = 30.0


class _Fleet:
    """Read once for a whole page of jobs."""

    def __init__(self, session: Session) -> None:
        self.boards: dict[str, list[Device]] = {}
        for board in session.query(Device):
            self.boards.setdefault(board.device_class, []).append(board)
        working = [one for alike in self.boards.values() for one in alike if one.state == "online" and not one.hold]
        self.buildable = {arch for worker in working for arch in worker.builds_for}
        self.busy = devices.busy_ids(session)
        self.open_states = rounds.open_states(session)
        self.waits = rounds.waits(session)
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
        if builders := [one.name for one in fleet.boards.get(devices.BUILDERS, []) if one.name in fleet.missing[asked]]:
            return f"a board named {builders[0]}: the worker of that name only builds"
        names = " and ".join(fleet.missing[asked])
        if names:
            return f"a board or class named {names} to attach"
        return job_policy(job.workload.operator).awaited_boards(job)
    working = {task.device_class for task in job.tasks if (task.id, "leased") in fleet.open_states}
    idle = (task for task in job.tasks if not task.ended and task.device_class not in working)
    waits = [*(fleet.waits.get(task.id) for task in job.tasks), *(_task_waits_for(fleet, task) for task in idle)]
    return "; ".join(dict.fromkeys(filter(None, waits))) or _slow_search(session, fleet, job)


def _slow_search(session: Session, fleet: _Fleet, job: Job) -> str | None:
    has_work = any((task.id, state) in fleet.open_states for task in job.tasks for state in ("queued", "leased"))
    if has_work or now(session) < (rounds.last_finished_at(session, job) or job.created_at) + SLOW_STEP_SECONDS:
        return None
    return "a search process, which may be busy, stopped or waiting for a free core: see its log"


def _task_waits_for(fleet: _Fleet, task: Task) -> str | None:
    alike = fleet.boards.get(task.device_class, [])
    suited = [board for board in alike if task.device_id in (None, board.id) and board.cpus >= task.threads]
    usable = {board.id for board in suited if board.state == "online" and board.hold is None}
    if usable:
        builds = any(board.role == "both" for board in suited if board.id in usable)
        if not builds and task.target["arch"] not in fleet.buildable:
            return f"a worker that can build for {task.target['arch']}, since {task.device_class} does not build"
        is_behind = (task.id, "queued") in fleet.open_states and usable <= fleet.busy
        return f"its turn on {task.device_class}" if is_behind else None
    wanted = f"{'its' if task.device_id else 'a'} board of class {task.device_class}"
    if held := [f"{board.name} is {_standing(board)}" for board in suited if board.hold]:
        return f"{wanted} to be in service ({', '.join(held[:3])})"
    return f"{wanted} to come online"


def _standing(board: Device) -> str:
    return " and ".join(dict.fromkeys(filter(None, (hold_of(board), state_of(board, busy=False)))))
