"""What a client asks for."""

from __future__ import annotations

import hashlib
import json
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StrictBool, StrictInt, model_validator

from ragtune import Workload
from ragtune.limits import MAX_JOB_DEVICES, MAX_JOB_SECONDS, MAX_KNOBS, MAX_PRIORITY, MAX_THREADS, MAX_TRIALS
from ragtune.validation import AtMost, Counted
from wire.messages import DeviceName

DEFAULT_TRIALS = 64
DEFAULT_MODEL_TRIALS = 192
DEFAULT_ACCELERATOR_TRIALS = 48

_Word = Annotated[str, Field(strict=True, max_length=100, pattern=r"^[ -~]*$")]
Knobs = Annotated[dict[_Word, StrictBool | StrictInt | _Word], AtMost(MAX_KNOBS)]


class Budget(Counted):
    """For each device class. The search ends with whichever runs out first; with neither, after 64 trials.

    Without `trials`, it also ends when no gain is left. A model's kernels share one budget, which is 192 by default.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    trials: Annotated[int, Field(strict=True, ge=0, le=MAX_TRIALS)] | None = None
    seconds: Annotated[float, Field(strict=True, gt=0, le=MAX_JOB_SECONDS)] | None = None


class JobRequest(Counted):
    model_config = ConfigDict(extra="forbid")

    workload: Workload
    budget: Budget = Budget()
    devices: Annotated[
        list[DeviceName], AtMost(MAX_JOB_DEVICES), Field(description="Names of boards or of classes.")
    ] = []
    threads: Annotated[int, Field(strict=True, ge=1, le=MAX_THREADS)] = 1
    strategy: Literal["model", "random"] = "model"
    seed: Annotated[int, Field(strict=True, ge=-(2**63), lt=2**63)] = 0
    priority: Annotated[
        int, Field(strict=True, ge=-MAX_PRIORITY, le=MAX_PRIORITY, description="Higher goes first.")
    ] = 0
    fix: Annotated[Knobs, Field(description="Knobs to hold still.")] = {}
    schedule: Annotated[Knobs | None, Field(description="Time this one schedule, without a search.")] = None

    @model_validator(mode="after")
    def _a_schedule_needs_no_search(self) -> Self:
        if self.schedule is not None and self.fix:
            raise ValueError("give schedule or fix, not both")
        if self.schedule is not None and self.budget.trials == 0:
            raise ValueError("timing a schedule takes one trial, and the budget has none")
        return self

    @property
    def trials(self) -> int | None:
        if self.schedule is not None:
            return 1
        if self.budget != Budget():
            return self.budget.trials
        if self.workload.operator.kind == "model":
            return DEFAULT_ACCELERATOR_TRIALS if self.workload.operator.accelerator else DEFAULT_MODEL_TRIALS
        return DEFAULT_TRIALS

    def digest(self) -> str:
        fields = {**self.model_dump(mode="json", exclude={"workload"}, exclude_defaults=True), "": self.workload.hash}
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
