"""A job owns tasks, a task runs rounds, and a round holds trials."""

from __future__ import annotations

from sqlalchemy import ForeignKey, Index, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from db.clock import Now
from db.models.base import NEVER_REUSE_IDS, Base, Json
from db.models.content import Workload
from db.models.fleet import Device

OPEN_TASK_STATES = ("opening", "searching", "finishing")


class Job(Base):
    __tablename__ = "jobs"
    __table_args__ = (Index(None, "state", "number"), Index(None, "workload_hash", "number"), NEVER_REUSE_IDS)

    number: Mapped[int] = mapped_column(primary_key=True)
    """The order of submission. Everything outside the database uses `id`."""
    id: Mapped[str] = mapped_column(unique=True)
    idempotency_key: Mapped[str | None] = mapped_column(unique=True)
    request_digest: Mapped[str]
    workload_hash: Mapped[str] = mapped_column(ForeignKey("workloads.hash"))
    budget_trials: Mapped[int | None]
    budget_seconds: Mapped[float | None]
    until_no_gain: Mapped[bool] = mapped_column(default=False, server_default=false())
    """No number of trials was asked for, so the search may end before its budget does."""
    devices: Mapped[list[str]]
    threads: Mapped[int]
    strategy: Mapped[str]
    seed: Mapped[int]
    fix: Mapped[Json]
    schedule: Mapped[Json | None]
    compare: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether its winners are timed beside other libraries."""
    priority: Mapped[int] = mapped_column(default=0)
    submitted_by: Mapped[str | None]
    state: Mapped[str] = mapped_column(default="queued")
    """queued, running, succeeded, failed or cancelled."""
    error: Mapped[str | None]
    bad_input: Mapped[bool] = mapped_column(default=False)
    note: Mapped[str | None]
    """Where the job departs from what was asked."""
    trials_done: Mapped[int] = mapped_column(default=0)
    event_count: Mapped[int] = mapped_column(default=0)
    created_at: Mapped[float] = mapped_column(default=Now())
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]

    workload: Mapped[Workload] = relationship()
    tasks: Mapped[list[Task]] = relationship(back_populates="job", order_by="Task.id")
    label_rows: Mapped[list[Label]] = relationship()

    @property
    def labels(self) -> dict[str, str]:
        return dict(sorted((label.key, label.value) for label in self.label_rows))

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def own_tasks(self) -> list[Task]:
        """One for each device class: those for the job's workload, and not for a model's kernels."""
        return [task for task in self.tasks if task.workload_hash == self.workload_hash]

    @property
    def unconstrained(self) -> bool:
        """Whether any schedule may be its result."""
        return not self.fix and self.schedule is None and self.budget_trials != 0


class Label(Base):
    __tablename__ = "labels"
    __table_args__ = (Index(None, "key", "value", "job_number"),)

    job_number: Mapped[int] = mapped_column(ForeignKey("jobs.number"), primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class Task(Base):
    """The search for one kernel, on one device class, with one thread count.

    A model's job has one for each of its kernels, and one that puts their results together and checks the whole.
    """

    __tablename__ = "tasks"
    __table_args__ = (Index(None, "workload_hash", "device_class", "threads"), Index(None, "state", "deadline"))

    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)
    workload_hash: Mapped[str] = mapped_column(ForeignKey("workloads.hash"))
    device_class: Mapped[str]
    device_id: Mapped[int | None] = mapped_column(ForeignKey("devices.id"))
    """Set if the job named one board, and not its class."""
    target: Mapped[Json]
    threads: Mapped[int]
    generator_version: Mapped[int]
    state: Mapped[str] = mapped_column(default="opening")
    """opening, searching, finishing; then succeeded, failed or cancelled."""
    deadline: Mapped[float | None]
    step_due_at: Mapped[float | None] = mapped_column(index=True)
    """When a search step was last asked for, until one has found nothing more to do."""
    step_requests: Mapped[int] = mapped_column(default=0)
    round_count: Mapped[int] = mapped_column(default=0)
    trials_done: Mapped[int] = mapped_column(default=0)
    phases: Mapped[Json] = mapped_column(default=dict)
    control_digest: Mapped[str | None] = mapped_column(ForeignKey("blobs.digest"))
    # These two have no constraint, which would make a cycle with `trials`.
    baseline_trial_id: Mapped[int | None]
    best_trial_id: Mapped[int | None]
    default_seconds: Mapped[float | None]
    """The default schedule's first time. It weighs a model's kernels, and scales a running task's leader."""
    plan: Mapped[Json | None]
    """Of a whole model: the knobs that belong to no one kernel, and how the search came to them."""
    kernel: Mapped[int | None]
    """Its place among a model's kernels. This and the columns after it are null in any other task."""
    calls: Mapped[int | None]
    """How often the model calls it for the outputs that are timed."""
    knobs: Mapped[Json | None]
    """Its part of the job's `fix` or `schedule`."""
    stored_trials: Mapped[int | None]
    """Those of earlier jobs, which count towards its share of the budget."""
    most_trials: Mapped[int | None]
    """What is left of that share. Null until every kernel's default has a time, and its hardware is known."""
    allotted: Mapped[int | None]
    """The trials that it may run so far. It rises to `most_trials`, a round at a time."""

    job: Mapped[Job] = relationship(back_populates="tasks")
    workload: Mapped[Workload] = relationship()
    best_trial: Mapped[Trial | None] = relationship(
        primaryjoin="foreign(Task.best_trial_id) == Trial.id", post_update=True
    )
    baseline_trial: Mapped[Trial | None] = relationship(
        primaryjoin="foreign(Task.baseline_trial_id) == Trial.id", post_update=True
    )

    @property
    def ended(self) -> bool:
        return self.state not in OPEN_TASK_STATES

    @property
    def whole(self) -> Task:
        """The task of the model whose kernel this is, or else this one. An accelerator's has kernels on a CPU too."""
        own = self.job.own_tasks
        return next((task for task in own if task.device_class == self.device_class), own[0])

    @property
    def kernel_tasks(self) -> list[Task]:
        """In the kernels' order."""
        return [task for task in self.job.tasks if task.workload_hash != self.workload_hash and task.whole is self]

    @property
    def weight(self) -> float:
        """A kernel's part in its model's time."""
        return (self.default_seconds or 0.0) * (1 if self.calls is None else self.calls)

    @property
    def budget_trials(self) -> int | None:
        return self.job.budget_trials if self.allotted is None else self.allotted

    @property
    def fix(self) -> Json:
        return self.job.fix if self.knobs is None or self.job.schedule is not None else self.knobs

    @property
    def schedule(self) -> Json | None:
        return self.job.schedule if self.knobs is None or self.job.schedule is None else self.knobs


class Round(Base):
    __tablename__ = "rounds"
    __table_args__ = (Index(None, "state", "device_class", "queued_at"), Index(None, "task_id", "state"))

    id: Mapped[int] = mapped_column(primary_key=True)
    task_id: Mapped[int] = mapped_column(ForeignKey("tasks.id"))
    device_class: Mapped[str]
    kind: Mapped[str]
    """opening, search or final."""
    stage: Mapped[str]
    """build or measure. Each has a lease of its own."""
    state: Mapped[str] = mapped_column(default="queued")
    """queued, leased, done, dropped or set_aside."""
    attempt: Mapped[int] = mapped_column(default=0)
    """Rises with each lease. A call that carries an older number is refused."""
    lapses: Mapped[int] = mapped_column(default=0)
    """Leases that ended with the board silent or failing."""
    shunned_id: Mapped[int | None]
    """The board that last failed at it, which does not get it again while another can."""
    waiting_for: Mapped[str | None]
    """What holds up its board, as of the lease's last renewal."""
    device_id: Mapped[int | None] = mapped_column(ForeignKey("devices.id"))
    queued_at: Mapped[float] = mapped_column(default=Now())
    woken_at: Mapped[float] = mapped_column(default=Now())
    lease_expires_at: Mapped[float | None]
    finished_at: Mapped[float | None]

    task: Mapped[Task] = relationship()
    trials: Mapped[list[Trial]] = relationship(order_by="Trial.id", cascade="all, delete-orphan")


class Trial(Base):
    __tablename__ = "trials"
    __table_args__ = (Index(None, "job_id", "number"), NEVER_REUSE_IDS)

    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"))
    task_id: Mapped[int] = mapped_column(ForeignKey("tasks.id"), index=True)
    round_id: Mapped[int] = mapped_column(ForeignKey("rounds.id"), index=True)
    role: Mapped[str]
    """Only `search` counts against a budget. The others are `control` (the default, when the search does not try it),
    `baseline`, `plan` (the search among a model's menu), `assembly` (a model from its kernels' best so far), and in the
    final round `finalist` and `rival` (which cannot be the job's result)."""
    number: Mapped[int | None]
    """A finished search trial's place in its job, from 1."""
    schedule: Mapped[Json]
    predicted: Mapped[float | None]
    status: Mapped[str] = mapped_column(default="pending")
    """pending, ok, or the kind of failure."""
    detail: Mapped[str | None]
    bundle_digest: Mapped[str | None] = mapped_column(ForeignKey("blobs.digest"), index=True)
    device_id: Mapped[int | None] = mapped_column(ForeignKey("devices.id"), index=True)
    seconds: Mapped[float | None]
    relative: Mapped[float | None]
    noise: Mapped[float | None]
    error: Mapped[float | None]
    by_batch_size: Mapped[Json | None]
    findings: Mapped[Json | None]
    """Of a whole model: its time by call, and how it compares with the original."""
    gains: Mapped[Json | None]
    """Of a final round's winner: its baselines, and its share of the peak."""
    phases: Mapped[Json] = mapped_column(default=dict)
    finished_at: Mapped[float | None]
    builder_id: Mapped[int | None] = mapped_column(index=True)
    """The board that built its binary, if this trial had it built."""
    withdrawn: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Its time or its binary came from a board that is no longer trusted. It is neither served nor learnt from."""

    device: Mapped[Device | None] = relationship()
    task: Mapped[Task] = relationship(foreign_keys=[task_id], viewonly=True)

    @property
    def control_seconds(self) -> float | None:
        """The time of the default schedule, which was timed in turns with it."""
        return self.seconds / self.relative if self.seconds and self.relative else None

    @property
    def speedup(self) -> float | None:
        return self.relative and 1 / self.relative


class Event(Base):
    __tablename__ = "events"

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    """Given under the job's lock, so that events commit in this order and a reader misses none."""
    kind: Mapped[str]
    data: Mapped[Json]
    created_at: Mapped[float] = mapped_column(default=Now())
    position: Mapped[int | None] = mapped_column(index=True, unique=True)
    """Of a change of state: its place among those of all jobs, from 1. See `db.events`."""
