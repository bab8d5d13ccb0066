"""An FPGA's final round: each finalist is synthesised, and those that fit run whole batches."""

from __future__ import annotations

from dataclasses import replace

from tuner.trial import Failure
from wire.messages import TrialReport
from workers.crew import Crew
from workers.lease import Lease
from workers.measuring import Task
from workers.measuring.messages import Built


def run_final(lease: Lease, crew: Crew, task: Task) -> None:
    """A finalist's bundle is replaced by one that has its resources, and on an open part its bitstream and clock."""
    orders, control = lease.assignment.trials, str(lease.assignment.control)
    built: dict[str, Built | Failure] = {}
    for digest in dict.fromkeys([control, *(str(order.bundle) for order in orders)]):
        built[digest] = crew.measurer.implement(lease.download(digest))
    fitting = {digest: each.bundle for digest, each in built.items() if isinstance(each, Built)}
    # A default that does not fit cannot win, but is still what the others are timed against.
    _, outcomes = crew.measurer.retime(task, list(fitting.values()), fitting.get(control) or lease.download(control))
    timed, reports = dict(zip(fitting, outcomes, strict=True)), []
    synthesis = sum(each.phases.get("build", 0.0) for each in built.values())
    for order in orders:
        digest = str(order.bundle)
        outcome = each if isinstance(each := built[digest], Failure) else timed[digest]
        if isinstance(outcome, Failure):
            reports.append(TrialReport(trial_id=order.id, failure=outcome))
        else:
            measurement = replace(outcome, phases=outcome.phases | {"build": synthesis})
            reports.append(TrialReport(trial_id=order.id, measurement=measurement, bundle=fitting[digest]))
    lease.report(reports)
