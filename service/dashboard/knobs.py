"""What a task's back end says of its knobs and schedules."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from db.models import Task
from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.target import Target
from service.jobs.spaces import whole_space
from service.models import knobs
from tuner.backends import get_backend

_OPERATOR: TypeAdapter[Operator] = TypeAdapter(Operator)
_NO_NEST = "This schedule is from another release's code generator, so its loops cannot be shown."


def default_and_help(task: Task) -> tuple[dict[str, Any], dict[str, str]]:
    if task.workload.kind == "model":
        defaults, helps = zip(*map(default_and_help, task.kernel_tasks), strict=True)
        return knobs.joined(defaults), knobs.joined(helps)
    space = whole_space(task.workload.operator, Target.model_validate(task.target), task.threads)
    return dict(space.default), {knob.name: knob.help for knob in space.knobs}


def loop_nest(task: Task, schedule: Mapping[str, Any]) -> list[str]:
    if task.workload.kind == "model":
        nests = (loop_nest(one, knobs.of_kernel(schedule, at)) for at, one in enumerate(task.kernel_tasks))
        return [line for at, nest in enumerate(nests) for line in (f"kernel {at}:", *(f"  {line}" for line in nest))]
    target = Target.model_validate(task.target)
    backend, operator = get_backend(target.backend), _OPERATOR.validate_python(task.workload.operator)
    if task.generator_version != backend.generator_version:
        return [_NO_NEST]
    try:
        return backend.describe(
            operator, backend.space(operator, target, task.threads).parse(schedule), target
        ).splitlines()
    except InputError:
        return [_NO_NEST]


def mark_differences(one: list[str], other: list[str]) -> list[list[dict[str, Any]]]:
    """Both texts' lines, each marked if the other lacks it. A change of depth alone is no difference."""
    sides = [[{"text": text, "differs": True} for text in lines] for lines in (one, other)]
    matcher = difflib.SequenceMatcher(None, [text.strip() for text in one], [text.strip() for text in other], False)
    for first, second, size in matcher.get_matching_blocks():
        for line in (*sides[0][first : first + size], *sides[1][second : second + size]):
            line["differs"] = False
    return sides
