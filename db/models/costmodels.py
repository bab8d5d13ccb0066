"""What the service has learnt from its history."""

from __future__ import annotations

from sqlalchemy import false
from sqlalchemy.orm import Mapped, mapped_column

from db.clock import Now
from db.models.base import Base, Json


class CostModel(Base):
    """One attempt to train a better model. The latest of a back end that is promoted and not retired is in use."""

    __tablename__ = "cost_models"

    backend: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    lineage: Mapped[str]
    """The generator and the prior that it follows from. Another release's models are not used."""
    promoted: Mapped[bool]
    retired: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Trials that it may have learnt from were withdrawn."""
    trials: Mapped[int]
    """How many it learnt from."""
    trials_done: Mapped[int]
    """By the back end's ended tasks, at that time. The next attempt waits until this has grown."""
    last_trial_id: Mapped[int]
    withdrawn_trials: Mapped[int]
    """Of those up to `last_trial_id`, at that time."""
    workloads: Mapped[list[str]]
    """The hashes of those that it learnt from."""
    scores: Mapped[Json]
    """On held-out workloads: a list for the `challenger`, which is this model, and one for the `incumbent`."""
    created_at: Mapped[float] = mapped_column(default=Now())
    model: Mapped[bytes | None] = mapped_column(deferred=True)
    """XGBoost's JSON, gzipped. Only a promoted version has it."""


class DeviceRates(Base):
    """The best that one core of a device class has been measured at."""

    __tablename__ = "device_rates"

    device_class: Mapped[str] = mapped_column(primary_key=True)
    multiply_adds: Mapped[float]
    read_bytes: Mapped[float]
