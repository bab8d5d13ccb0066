"""Which boards a job runs on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from sqlalchemy.orm import Session

from db import devices
from db.models import Device, Job, Task
from ragtune.errors import InputError
from tuner.backends import get_backend

NamedBoards = Mapping[str, Sequence[Device]]


def boards_for(session: Session, names: Sequence[str], suits: Callable[[Device], bool] | None = None) -> NamedBoards:
    """The boards behind each name. A job that names none gets the class with most boards online, of those that suit."""
    if names:
        return {name: devices.named(session, name) for name in names}
    online = devices.usable(session)
    if suits:
        online = [board for board in online if suits(board)] or online
    counts = Counter(board.device_class for board in online)
    best = max(online, key=lambda board: (board.timing == "measured", counts[board.device_class]), default=None)
    return {"": [board for board in online if best and board.device_class == best.device_class]}


def missing_boards(session: Session, names: Sequence[str]) -> list[str]:
    return [name for name, boards in boards_for(session, names).items() if not boards]


def tasks_on(job: Job, named: NamedBoards, check: Callable[[Device], object] | None = None) -> list[Task]:
    """A task for each device class, or none while a name has no board. `check` may refuse a class's board.

    One board named alone gets the whole task. Several names within one class open it to the class.
    """
    if not all(named.values()):
        return []
    names_by_class: dict[str, list[str]] = {}
    for name, boards in named.items():
        names_by_class.setdefault(boards[0].device_class, []).append(name)
    tasks = []
    for names in names_by_class.values():
        board = max((board for name in names for board in named[name]), key=lambda board: board.cpus)
        if job.threads > board.cpus:
            raise InputError(f"threads is {job.threads}, but {board.name} has {board.cpus} CPUs")
        if check:
            check(board)
        task = Task(
            workload_hash=job.workload_hash,
            device_class=board.device_class,
            device_id=board.id if names == [board.name] else None,
            target=board.target,
            threads=job.threads,
            generator_version=get_backend(board.backend).generator_version,
        )
        tasks.append(task)
    return tasks


def suited_boards(session: Session, task: Task) -> set[int]:
    suited = devices.usable_ids(session, task.device_class, task.threads)
    return suited & {task.device_id} if task.device_id else suited
