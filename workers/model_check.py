"""A board's part in a model's own rounds: fetch the weights, and have a child plan, check or time the model."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from measure.padding import NotMeasured
from ragtune import Workload
from tuner.backends import get_backend
from tuner.trial import Failure
from wire.assembly import Assembly, ModelGraph, read_assembly, write_assembly
from wire.messages import PEERS, Baseline, Gains, TrialOrder, TrialReport
from workers.devices import device_of
from workers.gains import NO_COMPILER, NO_ROOFLINE, gains_from, with_gains
from workers.lease import Lease
from workers.measuring import Built, Measurer, Task
from workers.measuring.messages import ModelPaddingRequest, ModelRequest, ModelResult, PlanRequest
from workers.pool import WorkerPool

_NO_PEERS = NotMeasured("a board runs no uploaded model in another library: use ragtune bench BUNDLE --original MODEL")
_SIMULATED = NotMeasured("this model runs partly in a simulator")
_EMULATED = NotMeasured("this model runs in an emulator")


def run_stage(lease: Lease, pool: WorkerPool, task: Task) -> None:
    assignment, measurer = lease.assignment, pool.measurer
    if assignment.control is None:
        lease.report([_build_menu(lease, pool, task) if assignment.stage == "build" else _plan(lease, pool, task)])
        return
    control = lease.download(assignment.control)
    with _files_of(lease, control) as folder:
        assemblies = {order.id: lease.download(order.bundle) for order in assignment.trials}
        timed = [assemblies[order.id] for order in assignment.trials if not order.baseline]
        request = ModelRequest(task, (control, *timed), folder, True, assignment.final, assignment.tries_chunkings)
        outcomes, reports = measurer.run_models(request), []
        for order in assignment.trials:
            own = assemblies[order.id]
            outcome = outcomes[control if order.baseline else own]
            if order.baseline and isinstance(outcome, ModelResult):
                outcome = measurer.run_models(replace(request, assemblies=(own,), timed=False))[own]
            reports.append(_report(order, outcome))
        reports = with_gains(assignment, reports, functools.partial(_gains, lease, pool, task, folder))
    lease.report(reports)  # Together, since a job that has a result must have its baseline too.


@contextmanager
def _files_of(lease: Lease, assembly: bytes) -> Iterator[Path]:
    graph = read_assembly(assembly).graph
    with tempfile.TemporaryDirectory(prefix="ragtune-model-") as folder:
        for name in ("parameters", "probes", "held_out", "searched"):
            with Path(folder, name).open("wb") as file:
                file.writelines(map(lease.fetch, getattr(graph, name)))
        yield Path(folder)


def _build_menu(lease: Lease, pool: WorkerPool, task: Task) -> TrialReport:
    """Each kernel with its default schedule."""
    (order,), graph = lease.assignment.trials, ModelGraph.model_validate(lease.assignment.menu)
    started, backend, built = time.perf_counter(), get_backend(task.target.backend), dict[int, Built | Failure]()

    def build(builder: Measurer, number: int) -> None:
        kernel = graph.kernels[number]
        own = replace(task, workload=Workload(operator=kernel, shapes={"lengths": [1]}))
        built[number] = builder.build(own, backend.space(kernel, task.target, task.threads).default)

    pool.share(range(len(graph.kernels)), build)
    bundles = []
    for _, outcome in sorted(built.items()):
        if isinstance(outcome, Failure):
            return _report(order, outcome)
        bundles.append(outcome.bundle)
    phases = {"build": time.perf_counter() - started}
    return TrialReport(trial_id=order.id, bundle=write_assembly(Assembly(graph, bundles)), phases=phases)


def _plan(lease: Lease, pool: WorkerPool, task: Task) -> TrialReport:
    (order,), started = lease.assignment.trials, time.perf_counter()
    menu = lease.download(order.bundle)
    with _files_of(lease, menu) as folder:
        found = pool.measurer.plan_model(PlanRequest(task, menu, folder))
    if isinstance(found, Failure):
        return _report(order, found)
    return TrialReport(trial_id=order.id, findings=found, phases={"plan": time.perf_counter() - started})


def _gains(lease: Lease, pool: WorkerPool, task: Task, folder: Path, report: TrialReport, order: TrialOrder) -> Gains:
    timed, asked, assembly = report.measurement, lease.assignment.gains, lease.download(order.bundle)
    assert timed and asked
    ratios: dict[Baseline, float | NotMeasured] = dict.fromkeys(PEERS if asked.compare else (), _NO_PEERS)
    if read_assembly(assembly).graph.steps.offloaded:
        return gains_from(task, timed, dict.fromkeys(("padded", *ratios), _SIMULATED), _SIMULATED)
    if task.target.is_emulated:
        return gains_from(task, timed, dict.fromkeys(("padded", *ratios), _EMULATED), _EMULATED)
    ratios["padded"] = pool.measurer.model_padding(ModelPaddingRequest(task, assembly, timed, folder))
    if not device_of(task).is_host_cpu:
        return gains_from(task, timed, ratios, NO_ROOFLINE)
    return gains_from(task, timed, ratios, pool.measurer.model_roofline(task, assembly) if pool.builds else NO_COMPILER)


def _report(order: TrialOrder, outcome: ModelResult | Failure) -> TrialReport:
    if isinstance(outcome, Failure):
        return TrialReport(trial_id=order.id, failure=outcome)
    return TrialReport(trial_id=order.id, measurement=outcome.measurement, findings=outcome.findings)
