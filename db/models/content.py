"""What is stored by its hash."""

from __future__ import annotations

from sqlalchemy import Index, false
from sqlalchemy.orm import Mapped, mapped_column

from db.clock import Now
from db.models.base import Base, Json


class Blob(Base):
    __tablename__ = "blobs"

    digest: Mapped[str] = mapped_column(primary_key=True)
    size: Mapped[int]
    created_at: Mapped[float] = mapped_column(default=Now())
    data: Mapped[bytes]


class Build(Base):
    """A board's word for a binary. It outlives pruned trials, since a later withdrawal must know who built what."""

    __tablename__ = "builds"

    digest: Mapped[str] = mapped_column(primary_key=True)
    """It has no constraint, which would keep the binary from being pruned."""
    device_id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    """0 for a binary that came in a history."""
    withdrawn: Mapped[bool] = mapped_column(default=False, server_default=false())


class Workload(Base):
    __tablename__ = "workloads"
    __table_args__ = (Index(None, "created_at", "hash"),)

    hash: Mapped[str] = mapped_column(primary_key=True)
    operator_hash: Mapped[str] = mapped_column(index=True)
    kind: Mapped[str]
    operator: Mapped[Json]
    profile: Mapped[list[float]]
    """The shapes in a few numbers, to find the nearest workload by."""
    created_at: Mapped[float] = mapped_column(default=Now())
    shapes: Mapped[Json] = mapped_column(deferred=True)

    @property
    def upload_digest(self) -> str | None:
        """Of the upload that its operator names."""
        return self.operator.get("digest")
