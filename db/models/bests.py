"""What is served."""

from __future__ import annotations

from sqlalchemy import ForeignKey, Index, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from db.clock import Now
from db.models.base import Base
from db.models.content import Workload
from db.models.jobs import Trial


class Best(Base):
    """Rows are only added. The latest for a workload, device class and thread count is the one that is served."""

    __tablename__ = "bests"
    __table_args__ = (
        Index(None, "workload_hash", "device_class", "threads", "id"),
        Index(None, "operator_hash", "device_class", "id"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    workload_hash: Mapped[str] = mapped_column(ForeignKey("workloads.hash"))
    operator_hash: Mapped[str]
    device_class: Mapped[str]
    threads: Mapped[int]
    generator_version: Mapped[int]
    trial_id: Mapped[int] = mapped_column(ForeignKey("trials.id"), index=True)
    baseline_trial_id: Mapped[int] = mapped_column(ForeignKey("trials.id"), index=True)
    reason: Mapped[str]
    """`final` if it won a final round, or `partial` if its job stopped before one. From a person: `promote`, `pin`,
    `unpin`, `rollback` or `import`."""
    actor: Mapped[str | None]
    """The name of that person's token."""
    note: Mapped[str | None]
    pinned: Mapped[bool] = mapped_column(default=False, server_default=false())
    """While this row is served, no job or import adds one after it."""
    withdrawn: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Its trial or its baseline is withdrawn, so the row before it is served."""
    created_at: Mapped[float] = mapped_column(default=Now())

    workload: Mapped[Workload] = relationship()
    trial: Mapped[Trial] = relationship(foreign_keys=[trial_id])
    baseline_trial: Mapped[Trial] = relationship(foreign_keys=[baseline_trial_id])
