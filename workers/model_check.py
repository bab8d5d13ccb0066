"""A board's part in a model's own rounds: fetch the weights, and have a child check and time the whole model."""

from __future__ import annotations

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

from measure.padding import NotMeasured
from tuner.trial import Failure
from wire.assembly import read_assembly
from wire.messages import PEERS, Baseline, Gains, TrialOrder, TrialReport
from workers.gains import NO_COMPILER, gains_from, with_gains
from workers.lease import Lease
from workers.measuring import Task
from workers.measuring.messages import ModelPaddingRequest, ModelRequest, ModelResult
from workers.pool import WorkerPool

_NO_PEERS = NotMeasured("a board runs no uploaded model in another library: use ragtune bench BUNDLE --original MODEL")
_SIMULATED = NotMeasured("this model runs partly in a simulator")


def run_stage(lease: Lease, pool: WorkerPool, task: Task) -> None:
    assignment, measurer = lease.assignment, pool.measurer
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
        reports = with_gains(assignment, reports, functools.partial(_gains, lease, pool, task, Path(folder)))
    lease.report(reports)  # Together, since a job that has a result must have its baseline too.


def _gains(lease: Lease, pool: WorkerPool, task: Task, folder: Path, report: TrialReport, order: TrialOrder) -> Gains:
    timed, asked, assembly = report.measurement, lease.assignment.gains, lease.download(order.bundle)
    assert timed and asked
    ratios: dict[Baseline, float | NotMeasured] = dict.fromkeys(PEERS if asked.compare else (), _NO_PEERS)
    if read_assembly(assembly).graph.steps.offloaded:
        return gains_from(task, timed, dict.fromkeys(("padded", *ratios), _SIMULATED), _SIMULATED)
    ratios["padded"] = pool.measurer.model_padding(ModelPaddingRequest(task, assembly, timed, folder))
    return gains_from(task, timed, ratios, pool.measurer.model_roofline(task, assembly) if pool.builds else NO_COMPILER)


def _report(order: TrialOrder, outcome: ModelResult | Failure) -> TrialReport:
    if isinstance(outcome, Failure):
        return TrialReport(trial_id=order.id, failure=outcome)
    return TrialReport(trial_id=order.id, measurement=outcome.measurement, findings=outcome.findings)
