"""The bodies that a board and the service exchange over HTTP. Both sides run the same release."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ragtune.runtime.target import Target
from tuner.space import Value
from tuner.trial import Failure, Measurement

DeviceName = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

LEASE_LOST = 409
"""The status of any call about a round that the board no longer holds. The board drops the round."""


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Registration(_Message):
    name: DeviceName
    target: Target
    cpus: Annotated[int, Field(ge=1, le=1 << 20)]
    memory_bytes: Annotated[int, Field(ge=1, le=1 << 60)]
    timing: Literal["measured", "emulated", "simulated"]
    version: str
    generator_version: int


class Welcome(_Message):
    device_id: int
    broker_url: str
    queue: str
    heartbeat_seconds: float


class TrialOrder(_Message):
    id: int
    schedule: dict[str, Value]
    baseline: bool
    """Build it for the baseline of the target's architecture, and check it without timing it."""
    bundle: Digest | None


class Assignment(_Message):
    """One stage of one round, with only the trials that still need that stage."""

    round_id: int
    attempt: int
    stage: Literal["build", "measure"]
    final: bool
    """Time all the trials together, on held-out batches."""
    workload: dict[str, Any]
    target: Target
    threads: int
    control: Digest | None
    """The default schedule's bundle, once it is built."""
    trials: list[TrialOrder]
    renew_seconds: float


class TrialReport(_Message):
    """A build gives `bundle`, a timing `measurement`, and a passed check neither. Any of them may give `failure`."""

    trial_id: int
    bundle: Digest | None = None
    measurement: Measurement | None = None
    failure: Failure | None = None
    phases: dict[str, float] = {}

    @model_validator(mode="after")
    def _times_are_positive(self) -> Self:
        times = (self.measurement.seconds, self.measurement.relative) if self.measurement else ()
        if not all(0 < time < math.inf for time in times):
            raise ValueError("a measured time must be positive and finite")
        return self


class Stored(_Message):
    digest: Digest


class Refusal(_Message):
    """The task cannot run on this device, whatever the schedule."""

    reason: str
    bad_input: bool
