"""The registry of policies. Nothing else in the service asks what kind a job or a task is."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Mapping
from typing import Any, cast

from db.models import Task
from service.policies.base import JobPolicy, TaskPolicy

JOB_POLICIES = {
    "operator": "service.operators:OperatorJob",
    "model": "service.models.job:ModelJob",
    "quality": "service.models.job:QualityJob",
    "accelerator": "service.models.accelerator:AcceleratorJob",
}
TASK_POLICIES = {
    "operator": "service.operators:OperatorTask",
    "model": "service.models.step:ModelTask",
    "quality": "service.models.step:QualityTask",
    "kernel": "service.models.step:KernelTask",
    "accelerator": "service.models.accelerator:AcceleratorTask",
}


def job_policy(operator: Mapping[str, Any]) -> JobPolicy:
    return cast(JobPolicy, _instance(JOB_POLICIES[_kind(operator)]))


def task_policy(task: Task) -> TaskPolicy:
    kind = _kind(task.workload.operator) if task.kernel is None else "kernel"
    return cast(TaskPolicy, _instance(TASK_POLICIES[kind]))


def _kind(operator: Mapping[str, Any]) -> str:
    if operator["kind"] != "model":
        return "operator"
    return next((kind for kind in ("accelerator", "quality") if operator.get(kind)), "model")


@functools.cache
def _instance(name: str) -> object:
    return pkgutil.resolve_name(name)()
