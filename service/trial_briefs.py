"""A trial of any role, as something that could be served."""

from __future__ import annotations

from typing import Self

from pydantic import BaseModel

from db.models import Trial
from service.views import board_of
from tuner.space import Value


class TrialBrief(BaseModel):
    id: int
    job_id: str
    role: str
    number: int | None
    status: str
    detail: str | None
    schedule: dict[str, Value]
    seconds: float | None
    relative: float | None
    noise: float | None
    device_class: str
    threads: int
    device: str | None
    timing: str | None

    @classmethod
    def of(cls, trial: Trial) -> Self:
        place = {"device_class": trial.task.device_class, "threads": trial.task.threads, **board_of(trial)}
        return cls(**{name: getattr(trial, name) for name in cls.model_fields if name not in place}, **place)
