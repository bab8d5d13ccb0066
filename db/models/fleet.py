"""Boards, their health, and who may call."""

from __future__ import annotations

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from db.clock import Now
from db.models.base import Base, Json


class Device(Base):
    __tablename__ = "devices"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    backend: Mapped[str]
    device_class: Mapped[str] = mapped_column(index=True)
    target: Mapped[Json]
    cpus: Mapped[int]
    memory_bytes: Mapped[int]
    timing: Mapped[str]
    version: Mapped[str]
    state: Mapped[str]
    """online or offline."""
    last_seen_at: Mapped[float]
    created_at: Mapped[float] = mapped_column(default=Now())
    token_id: Mapped[int | None]
    """The token that it attached with, and the only one that may act for it."""
    hold: Mapped[str | None]
    """Why it gets no work: drained, revoked, or in quarantine as failing or drifting."""
    hold_reason: Mapped[str | None]
    held_at: Mapped[float | None]
    load: Mapped[float] = mapped_column(server_default="0")
    """The share of about the last minute that it spent on rounds."""
    failures: Mapped[int] = mapped_column(server_default="0")
    """Different rounds that it has failed in a row."""
    failed_round_id: Mapped[int | None]
    control_drift: Mapped[float | None]
    """The latest `ControlTiming.drift`."""
    drifted_rounds: Mapped[int] = mapped_column(server_default="0")
    role: Mapped[str] = mapped_column(server_default="both")
    """Which stages it runs: build, measure or both."""
    builds_for: Mapped[list[str]] = mapped_column(server_default="[]")
    """The architectures for which it builds on behalf of boards that only measure."""
    hardware: Mapped[str] = mapped_column(server_default="")
    throttling: Mapped[str | None]
    """Why it ran slower than it can, when it last timed a round."""


class ControlTiming(Base):
    """What the default schedule took on a board in one search round."""

    __tablename__ = "control_timings"
    __table_args__ = (Index(None, "device_id", "subject", "id"), Index(None, "device_id", "id"))

    id: Mapped[int] = mapped_column(primary_key=True)
    device_id: Mapped[int] = mapped_column(ForeignKey("devices.id"))
    subject: Mapped[str]
    """The workload, thread count and generator. Only timings of one subject compare."""
    seconds: Mapped[float]
    drift: Mapped[float | None]
    """How much slower it was than the board's first timings of the subject: 0.1 is 10%. None for those."""
    created_at: Mapped[float] = mapped_column(default=Now())


class Token(Base):
    """Rows are never deleted, so a service that has had a token stays closed."""

    __tablename__ = "tokens"

    id: Mapped[int] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(unique=True)
    name: Mapped[str]
    role: Mapped[str]
    created_by: Mapped[str]
    created_at: Mapped[float] = mapped_column(default=Now())
    revoked_at: Mapped[float | None]
