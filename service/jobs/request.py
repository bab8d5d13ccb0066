"""What a client asks for."""

from __future__ import annotations

import hashlib
import json
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StrictBool, StrictInt, model_validator

from ragtune import Workload
from ragtune.limits import MAX_JOB_DEVICES, MAX_KNOBS, MAX_PRIORITY, MAX_THREADS
from ragtune.validation import AtMost, Counted
from service.policies import job_policy
from service.views import Budget
from wire.messages import DeviceName

_Word = Annotated[str, Field(strict=True, max_length=100, pattern=r"^[ -~]*$")]
Knobs = Annotated[dict[_Word, StrictBool | StrictInt | _Word], AtMost(MAX_KNOBS)]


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
    compare: Annotated[StrictBool, Field(description="Time the winner beside ONNX Runtime and PyTorch.")] = False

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
        return job_policy(self.workload.operator.canonical()).default_trials

    def digest(self) -> str:
        fields = {**self.model_dump(mode="json", exclude={"workload"}, exclude_defaults=True), "": self.workload.hash}
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
