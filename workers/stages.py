"""Running one stage of a round. Each trial is reported as it ends, so that a death loses only the latest."""

from __future__ import annotations

from ragtune import Workload
from tuner.space import Schedule
from tuner.trial import Failure, Outcome
from wire.messages import TrialOrder, TrialReport
from workers import fpga_batches, fpga_final, model_check
from workers.crew import Crew
from workers.lease import Lease
from workers.measuring import Checked, Measurer, Task


def run_stage(lease: Lease, crew: Crew) -> None:
    assignment, measurer = lease.assignment, crew.measurer
    task = Task(Workload.parse(assignment.workload), assignment.target, assignment.threads)
    if task.workload.operator.kind == "model":
        model_check.run_stage(lease, measurer, task)
        return
    is_fpga = task.target.backend == "fpga"
    if is_fpga:
        fpga_batches.batches_of(task.workload, True)  # Too much is refused before any hardware is built.
    if assignment.stage == "build":
        crew.share(assignment.trials, lambda builder, order: lease.report([_build(builder, task, order)]))
        return
    if is_fpga and assignment.final:
        fpga_final.run_final(lease, crew, task)
        return
    control = lease.download(assignment.control)
    if assignment.final:
        _, outcomes = measurer.retime(task, [lease.download(order.bundle) for order in assignment.trials], control)
        lease.report([_report(order, outcome) for order, outcome in zip(assignment.trials, outcomes, strict=True)])
        return
    for order in assignment.trials:
        bundle = lease.download(order.bundle)
        outcome = measurer.check(task, bundle) if order.baseline else measurer.measure(task, bundle, control)
        lease.report([_report(order, outcome)])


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
