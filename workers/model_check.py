"""A board's part in a model's own rounds: fetch the weights, and have a child check and time the whole model."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.trial import Failure, Measurement
from wire.assembly import read_assembly
from wire.messages import Findings, TrialOrder, TrialReport
from workers.lease import Lease
from workers.measuring import Measurer, Task
from workers.measuring.messages import Blame


@dataclass(frozen=True)
class ModelRequest:
    """The answer is a `Verdict` for each assembly, with times relative to the first's."""

    task: Task
    assemblies: tuple[bytes, ...]
    folder: Path
    """It holds the files `parameters` and `probes`."""
    timed: bool
    final: bool


@dataclass(frozen=True)
class Verdict:
    findings: Findings
    measurement: Measurement | None


def run_stage(lease: Lease, measurer: Measurer, task: Task) -> None:
    assignment = lease.assignment
    control = lease.download(assignment.control)
    graph = read_assembly(control).graph
    with tempfile.TemporaryDirectory(prefix="ragtune-model-") as folder:
        for name, pieces in (("parameters", graph.parameters), ("probes", graph.probes)):
            with Path(folder, name).open("wb") as file:
                file.writelines(map(lease.fetch, pieces))
        request = ModelRequest(task, (control,), Path(folder), timed=True, final=assignment.final)
        assemblies = {order.id: lease.download(order.bundle) for order in assignment.trials}
        timed = [assemblies[order.id] for order in assignment.trials if not order.baseline]
        outcomes, reports = _in_turns(measurer, request, timed), []
        for order in assignment.trials:
            outcome = outcomes[control if order.baseline else assemblies[order.id]]
            if order.baseline and isinstance(outcome, Verdict):
                answer = measurer.run_model(replace(request, assemblies=(assemblies[order.id],), timed=False))
                outcome = answer.failure if isinstance(answer, Blame) else answer[0]
            reports.append(_report(order, outcome))
    lease.report(reports)  # Together, since a job that has a result must have its baseline too.


def _in_turns(measurer: Measurer, request: ModelRequest, assemblies: Sequence[bytes]) -> dict[bytes, Verdict | Failure]:
    """The request names the control. One that fails is left out, and the rest are timed again."""
    outcomes: dict[bytes, Verdict | Failure] = {}
    while left := [one for one in dict.fromkeys([*request.assemblies, *assemblies]) if one not in outcomes]:
        answer = measurer.run_model(replace(request, assemblies=tuple(left)))
        if not isinstance(answer, Blame):
            outcomes.update(zip(left, answer, strict=True))
        else:
            outcomes.update(dict.fromkeys([left[answer.bundle]] if answer.bundle else left, answer.failure))
    return outcomes


def _report(order: TrialOrder, outcome: Verdict | Failure) -> TrialReport:
    if isinstance(outcome, Failure):
        return TrialReport(trial_id=order.id, failure=outcome)
    return TrialReport(trial_id=order.id, measurement=outcome.measurement, findings=outcome.findings)
