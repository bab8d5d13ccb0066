"""The policies of a job that tunes one operator: a task for each device class, which searches the back end's space."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import IO, Any, TypeVar

from sqlalchemy.orm import Session

import ragtune
from db import workloads
from db.models import Job, Task, Workload
from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.bundle import merge_bundles, read_bundle
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.manifest import Signature
from ragtune.runtime.target import Target
from service.costmodels.prediction import predict
from service.jobs import placement
from service.jobs.planning import Planner, demand_for
from service.jobs.spaces import is_stale, operator_of, space_of, spaces_of
from service.policies.base import Binaries, JobPolicy, Proposer, TaskPolicy
from tuner.backends import get_backend
from tuner.ops import program_of
from tuner.search import Proposal
from tuner.space import Schedule

_Answer = TypeVar("_Answer")
_NO_NEST = "Another code generator built this,\nso its loops cannot be shown."


def call_of(signature: Signature) -> tuple[list[str], str | None]:
    """For an example of a call once the weights are bound: its arguments, and `out` if it writes in place."""
    updated = [each for each in signature.outputs if each.updated]
    names = [each.name for each in signature.inputs if not each.constant]
    names += () if signature.one_matrix else signature.offsets
    names += [size for size in signature.named_sizes if not any(size in each.dims for each in updated)]
    outs = ", ".join(each.name if each.updated else "None" for each in signature.outputs)
    return names, None if not updated else f"({outs})" if len(signature.outputs) > 1 else outs


class OperatorJob(JobPolicy):
    default_trials = 64
    can_be_a_kernel = True

    def admit(self, session: Session, workload: ragtune.Workload) -> None:
        program_of(workload.operator)

    def opening_tasks(self, session: Session, job: Job) -> list[Task]:
        named = placement.boards_for(session, job.devices)
        return placement.tasks_on(job, named, lambda board: spaces_of(job, Target.model_validate(board.target)))

    def write_bundle(self, session: Session, workload: Workload, binaries: Binaries, file: IO[bytes]) -> None:
        file.write(merge_bundles(binaries, workloads.to_json(workload)))

    def usage(self, binary: bytes) -> dict[str, Any]:
        manifest = read_bundle(binary).manifest
        signature, backend = manifest.signature, manifest.libraries[0].target.backend
        arguments, out = call_of(signature)
        return {
            "constants": signature.constants,
            "arguments": arguments,
            **({"out": out} if out else {}),
            "device": get_executor(backend).device_hint,
        }

    def predict(self, session: Session, workload: Workload, target: Target, threads: int) -> Proposal | None:
        return predict(session, workload, target, threads)


class OperatorTask(TaskPolicy):
    searches = True

    def proposer(self, session: Session, task: Task) -> Proposer | None:
        demand = demand_for(session, task)
        return Planner(session, task, demand, self.trials_so_far(task)).next_rounds if demand else None

    def trials_so_far(self, task: Task) -> float:
        """Those that have used up its time. They tell how many more will fit."""
        return task.trials_done

    def default_and_help(self, task: Task) -> tuple[dict[str, Any], dict[str, str]]:
        space = space_of(task)
        return dict(space.default), {knob.name: knob.help for knob in space.knobs}

    def loop_nest(self, task: Task, schedule: Mapping[str, Any]) -> list[str]:
        nest = _ask(get_backend(task.target["backend"]).describe, task, schedule)
        return (_NO_NEST if nest is None else nest).splitlines()

    def rewrites(self, task: Task, schedule: Mapping[str, Any]) -> list[str]:
        return _ask(get_backend(task.target["backend"]).rewrites, task, schedule) or []


def _ask(
    question: Callable[[Operator, Schedule, Target], _Answer], task: Task, schedule: Mapping[str, Any]
) -> _Answer | None:
    """The back end's answer about a stored schedule. None if that is from another release's code generator."""
    if is_stale(task):
        return None
    target = Target.model_validate(task.target)
    try:
        return question(operator_of(task.workload.operator), space_of(task).parse(schedule), target)
    except InputError:
        return None
