"""A board's part in a model's own rounds: fetch the weights, and have a child check and time the whole model."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from tuner.trial import Failure
from wire.assembly import read_assembly
from wire.messages import TrialOrder, TrialReport
from workers.lease import Lease
from workers.measuring import Measurer, Task
from workers.measuring.messages import ModelRequest, ModelResult


def run_stage(lease: Lease, measurer: Measurer, task: Task) -> None:
    assignment = lease.assignment
    control = lease.download(assignment.control)
    graph = read_assembly(control).graph
    with tempfile.TemporaryDirectory(prefix="ragtune-model-") as folder:
        for name, pieces in (("parameters", graph.parameters), ("probes", graph.probes)):
            with Path(folder, name).open("wb") as file:
                file.writelines(map(lease.fetch, pieces))
        assemblies = {order.id: lease.download(order.bundle) for order in assignment.trials}
        timed = [assemblies[order.id] for order in assignment.trials if not order.baseline]
        request = ModelRequest(task, (control, *timed), Path(folder), timed=True, final=assignment.final)
        outcomes, reports = measurer.run_models(request), []
        for order in assignment.trials:
            own = assemblies[order.id]
            outcome = outcomes[control if order.baseline else own]
            if order.baseline and isinstance(outcome, ModelResult):
                outcome = measurer.run_models(replace(request, assemblies=(own,), timed=False))[own]
            reports.append(_report(order, outcome))
    lease.report(reports)  # Together, since a job that has a result must have its baseline too.


def _report(order: TrialOrder, outcome: ModelResult | Failure) -> TrialReport:
    if isinstance(outcome, Failure):
        return TrialReport(trial_id=order.id, failure=outcome)
    return TrialReport(trial_id=order.id, measurement=outcome.measurement, findings=outcome.findings)
