"""What is stored by its hash."""

from __future__ import annotations

from sqlalchemy.orm import Mapped, mapped_column

from db.clock import Now
from db.models.base import Base, Json


class Blob(Base):
    __tablename__ = "blobs"

    digest: Mapped[str] = mapped_column(primary_key=True)
    size: Mapped[int]
    created_at: Mapped[float] = mapped_column(default=Now())
    data: Mapped[bytes]


class Workload(Base):
    __tablename__ = "workloads"

    hash: Mapped[str] = mapped_column(primary_key=True)
    operator_hash: Mapped[str] = mapped_column(index=True)
    kind: Mapped[str]
    operator: Mapped[Json]
    profile: Mapped[list[float]]
    """The shapes in a few numbers, to find the nearest workload by."""
    created_at: Mapped[float] = mapped_column(default=Now())
    shapes: Mapped[Json] = mapped_column(deferred=True)
