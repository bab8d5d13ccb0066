"""What differs between kinds of job, and between kinds of task. A policy keeps no state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal

from sqlalchemy.orm import Session

import ragtune
from db.models import Job, Round, Task, Trial, Workload
from ragtune.runtime.target import Target
from service.context import Service
from service.errors import NotFound
from tuner.search import Proposal

Binaries = Sequence[tuple[bytes, Mapping[str, Any]]]
"""Trials' binaries, each with its provenance."""


@dataclass(frozen=True)
class RoundPlan:
    kind: Literal["opening", "search", "final"]
    trials: list[Trial]


Proposer = Callable[[], list[RoundPlan]]


class JobPolicy(ABC):
    """How a workload becomes tasks, and how their results become what a user gets."""

    default_trials: int
    can_be_a_kernel: bool
    """Whether another job may have a task for this workload."""

    def prepare(self, service: Service, workload: ragtune.Workload, devices: Sequence[str]) -> ragtune.Workload:
        """Slow work before the job is stored, outside any transaction. Returns the workload to store."""
        return workload

    @abstractmethod
    def admit(self, session: Session, workload: ragtune.Workload) -> str | None:
        """Refuse what no board could run. Returns the job's note."""

    @abstractmethod
    def opening_tasks(self, session: Session, job: Job) -> list[Task]:
        """None of them until every board has attached. It needs the job's lock."""

    def awaited_boards(self, job: Job) -> str:
        """What a job without tasks waits for, where no board that it names is missing."""
        return "a board to attach"

    @abstractmethod
    def write_bundle(self, session: Session, workload: Workload, binaries: Binaries, file: IO[bytes]) -> None:
        """Write it to the file."""

    @abstractmethod
    def usage(self, binary: bytes) -> dict[str, Any]:
        """What a page needs to write the lines that call the bundle of a trial's binary."""

    def require_default(self) -> None:  # noqa: B027
        """Raise NotFound if there is no schedule to give before a job has run."""

    def predict(self, session: Session, workload: Workload, target: Target, threads: int) -> Proposal | None:
        """The cost model's choice."""
        return None

    def profiles(self, session: Session, job: Job) -> list[Any]:
        """The time by kernel, for each device class."""
        raise NotFound(f"job {job.id} tunes one operator, and only a model's job has kernels")

    def kernel_numbers(self, count: int) -> list[int]:
        """Those that each device class must have, in an imported job that claims so many."""
        return []

    def built_for(self, operator: Mapping[str, Any]) -> Mapping[str, Any]:
        """As much of the operator as its binaries record."""
        return operator


class TaskPolicy(ABC):
    """Which rounds a task runs, and what follows from its end."""

    searches: bool
    """Whether it tries the schedules of a back end's space, so that the cost model can learn from it."""
    scales_results = True
    """Whether its leader's time is scaled to `default_seconds` while it runs, so that boards' speeds compare."""

    def proposer(self, session: Session, task: Task) -> Proposer | None:
        """Read what the search needs. The proposer runs afterwards, outside any transaction."""
        return None

    def next_rounds(self, session: Session, task: Task, proposed: list[RoundPlan], is_current: bool) -> list[RoundPlan]:
        """The rounds to store, under the job's lock. `is_current` is whether nothing has happened since the read."""
        return proposed

    def instructions(self, session: Session, round_: Round) -> dict[str, Any]:
        """The fields of the round's `Assignment` that only this kind of task has."""
        return {}

    def on_success(self, session: Session, task: Task) -> None:  # noqa: B027
        """It has ended well, and its job goes on."""

    def end_beside_failure(self, keep: bool) -> tuple[str, bool]:
        """Its state when a task that it works with has failed, and whether its best so far is served."""
        return "failed", keep

    def locate(self, task: Task, reason: str) -> str:
        """A failure's reason, with where in the job it happened."""
        return reason

    def name_of_failed(self, what: str) -> str:
        """What to call a trial whose failure ends the task."""
        return what

    @abstractmethod
    def default_and_help(self, task: Task) -> tuple[dict[str, Any], dict[str, str]]:
        """The default schedule, and what each knob means."""

    @abstractmethod
    def loop_nest(self, task: Task, schedule: Mapping[str, Any]) -> list[str]: ...

    @abstractmethod
    def rewrites(self, task: Task, schedule: Mapping[str, Any]) -> list[str]:
        """A line for each rewrite that the schedule applies."""

    def overview(self, session: Session, task: Task, fold: bool) -> dict[str, Any] | None:
        """Its kernels and their graph, for the dashboard. With `fold`, repeated layers are drawn once."""
        return None
