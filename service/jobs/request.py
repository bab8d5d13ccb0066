"""What a client asks for."""

from __future__ import annotations

import copy
import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, GetJsonSchemaHandler, StrictBool, StrictInt, model_validator
from pydantic_core import CoreSchema

from ragtune import Workload
from ragtune.limits import MAX_JOB_DEVICES, MAX_KNOBS, MAX_PRIORITY, MAX_THREADS
from ragtune.validation import AtMost, Counted
from service.policies import job_policy
from service.views import Budget, Labels
from wire.messages import DeviceName

_Word = Annotated[str, Field(strict=True, max_length=100, pattern=r"^[ -~]*$")]
Knobs = Annotated[dict[_Word, StrictBool | StrictInt | _Word], AtMost(MAX_KNOBS)]
_WORKLOAD_FIELDS = tuple(Workload.model_fields)
_EXAMPLE = {"operator": {"kind": "layer_norm", "features": 384}, "shapes": {"lengths": [12, 40]}}


class JobRequest(Counted):
    """Give `workload`, or its `operator` and `shapes` in its place. So a workload's file is a request as it is."""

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
    labels: Labels = {}

    @model_validator(mode="before")
    @classmethod
    def _gather_workload(cls, value: object) -> object:
        if not isinstance(value, dict) or not (loose := [name for name in _WORKLOAD_FIELDS if name in value]):
            return value
        if "workload" in value:
            raise ValueError(f"give workload, or operator and shapes in its place, not both workload and {loose[0]}")
        # Parsed here, so that an error names the field as it was sent.
        workload = Workload.parse({name: value[name] for name in loose})
        return {name: field for name, field in value.items() if name not in loose} | {"workload": workload}

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler.resolve_ref_schema(handler(core_schema))
        fields = schema["properties"]
        fields |= copy.deepcopy(handler.resolve_ref_schema(fields["workload"])["properties"])
        schema.pop("required", None)
        return schema | {
            "if": {"required": ["workload"]},
            "then": {"properties": dict.fromkeys(_WORKLOAD_FIELDS, False)},
            "else": {"required": list(_WORKLOAD_FIELDS)},
            "examples": [_EXAMPLE, {"workload": _EXAMPLE, "budget": {"trials": 16}, "labels": {"team": "search"}}],
        }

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
