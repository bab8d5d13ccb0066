"""Running one stage of a round. Each trial is reported as it ends, so that a death loses only the latest."""

from __future__ import annotations

import functools
from dataclasses import replace

from measure.padding import NotMeasured
from ragtune import Workload
from tuner.space import Schedule
from tuner.trial import Failure, Outcome
from wire.messages import PEERS, Baseline, Gains, TrialOrder, TrialReport
from workers import model_check
from workers.devices.base import BoardDevice
from workers.gains import NO_COMPILER, NO_ROOFLINE, gains_from, with_gains
from workers.lease import Lease
from workers.measuring import Built, Checked, Measurer, Task
from workers.pool import WorkerPool

_NO_PEERS = NotMeasured("other libraries are timed only beside a kernel that runs on a real CPU")


def run_stage(lease: Lease, device: BoardDevice, pool: WorkerPool) -> None:
    assignment, measurer = lease.assignment, pool.measurer
    task = Task(Workload.parse(assignment.workload), assignment.target, assignment.threads, device.name)
    if task.workload.operator.kind == "model":
        model_check.run_stage(lease, pool, task)
        return
    device.admit(task)
    if assignment.stage == "build":
        pool.share(assignment.trials, lambda builder, order: lease.report([_build(builder, task, order)]))
    elif assignment.final:
        reports = _final(lease, device, measurer, task)
        lease.report(with_gains(assignment, reports, functools.partial(_gains, lease, device, pool, task)))
    else:
        control = lease.download(assignment.control)
        for order in assignment.trials:
            bundle = lease.download(order.bundle)
            outcome = measurer.check(task, bundle) if order.baseline else measurer.measure(task, bundle, control)
            lease.report([_report(order, outcome)])


def _final(lease: Lease, device: BoardDevice, measurer: Measurer, task: Task) -> list[TrialReport]:
    """All are timed together. Where the device finalises, each finalist's bundle is replaced by the one timed."""
    orders, control = lease.assignment.trials, lease.assignment.control
    bundles = {digest: lease.download(digest) for digest in [control, *(order.bundle for order in orders)]}
    finalised = {digest: measurer.finalise(task, each) for digest, each in bundles.items() if device.finalise}
    # A default that fails here cannot win, but is still what the others are timed against.
    bundles |= {digest: each.bundle for digest, each in finalised.items() if isinstance(each, Built)}
    outcomes: dict[str | None, Outcome]
    outcomes = {digest: each for digest, each in finalised.items() if isinstance(each, Failure)}
    left = [order.bundle for order in orders if order.bundle not in outcomes]
    _, timed = measurer.retime(task, [bundles[digest] for digest in left], bundles[control])
    outcomes.update(zip(left, timed, strict=True))
    building, reports = sum(each.phases.get("build", 0.0) for each in finalised.values()), []
    for order in orders:
        outcome = outcomes[order.bundle]
        if finalised and not isinstance(outcome, Failure):
            measurement = replace(outcome, phases=outcome.phases | {"build": building})
            reports.append(TrialReport(trial_id=order.id, measurement=measurement, bundle=bundles[order.bundle]))
        else:
            reports.append(_report(order, outcome))
    return reports


def _gains(
    lease: Lease, device: BoardDevice, pool: WorkerPool, task: Task, report: TrialReport, order: TrialOrder
) -> Gains:
    measurer, timed, asked = pool.measurer, report.measurement, lease.assignment.gains
    assert timed and asked
    bundle = report.bundle or lease.download(order.bundle)
    ratios: dict[Baseline, float | NotMeasured] = {"padded": measurer.padding(task, bundle, timed)}
    if asked.compare:
        for library in PEERS:
            ratios[library] = measurer.peer(task, bundle, library) if device.is_host_cpu else _NO_PEERS
    if not device.is_host_cpu:
        return gains_from(task, timed, ratios, NO_ROOFLINE)
    return gains_from(task, timed, ratios, measurer.roofline(task, bundle) if pool.builds else NO_COMPILER)


def _build(measurer: Measurer, task: Task, order: TrialOrder) -> TrialReport:
    built = measurer.build(task, Schedule(order.schedule), task.target.baseline() if order.baseline else None)
    if isinstance(built, Failure):
        return _report(order, built)
    return TrialReport(trial_id=order.id, bundle=built.bundle, phases=built.phases)


def _report(order: TrialOrder, outcome: Outcome | Checked) -> TrialReport:
    if isinstance(outcome, Failure):
        return TrialReport(trial_id=order.id, failure=outcome)
    if isinstance(outcome, Checked):
        return TrialReport(trial_id=order.id, phases=outcome.phases)
    return TrialReport(trial_id=order.id, measurement=outcome)
