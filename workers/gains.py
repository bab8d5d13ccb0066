"""After a final round: what its winners gain over padding and over other libraries, and how near the peak they run.

A figure that cannot be had gets a reason, and never fails the round.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from measure.padding import NotMeasured
from measure.roofline import Roofline
from tuner.space import Schedule
from tuner.trial import Measurement, Trial, winners
from wire.messages import Assignment, Baseline, Figure, Gains, TrialOrder, TrialReport
from workers.measuring import Task

NO_COMPILER = NotMeasured("measuring the peak needs the compiler, and this board does not build")
NO_ROOFLINE = NotMeasured("the peak is measured only on a real CPU")
_REASON_CHARACTERS = 300


def with_gains(
    assignment: Assignment, reports: Sequence[TrialReport], measure: Callable[[TrialReport, TrialOrder], Gains]
) -> list[TrialReport]:
    """There are two winners where the stored best, or the default, beats all that the job may choose from."""
    if assignment.gains is None:
        return list(reports)
    by_id, orders = {report.trial_id: report for report in reports}, assignment.trials
    finals = [Trial(Schedule(order.schedule), by_id[order.id].measurement) for order in orders]
    rivals = {Schedule(order.schedule) for order in orders if order.rival}
    control = next((order for order in orders if order.bundle == assignment.control), orders[0])
    stored = None if assignment.gains.stored is None else Schedule(assignment.gains.stored)
    chosen, started = winners(finals, rivals, Schedule(control.schedule), stored) or (), time.perf_counter()
    for order in orders:
        if Schedule(order.schedule) in chosen:
            report = by_id[order.id]
            by_id[order.id] = report.model_copy(update={"gains": measure(report, order)})
    if timed := by_id[control.id].measurement:  # The control reports the whole round's phases.
        timed = replace(timed, phases=timed.phases | {"baselines": time.perf_counter() - started})
        by_id[control.id] = by_id[control.id].model_copy(update={"measurement": timed})
    return list(by_id.values())


def gains_from(
    task: Task, timed: Measurement, ratios: Mapping[Baseline, float | NotMeasured], roof: Roofline | NotMeasured
) -> Gains:
    """`ratios` has each baseline's time over the winner's."""
    baselines: dict[Baseline, float] = {}
    missing: dict[Figure, NotMeasured] = {}
    for name, ratio in ratios.items():
        if isinstance(ratio, NotMeasured):
            missing[name] = ratio
        else:
            baselines[name] = ratio * timed.seconds
    share = None
    if isinstance(roof, NotMeasured):
        missing["peak_share"] = roof
    else:
        weights = task.workload.batch_sizes()
        mean = sum(weight * timed.by_batch_size[size] for size, weight in weights.items()) / sum(weights.values())
        share = roof.share_of(mean)
    reasons = {name: _one_line(each.reason) for name, each in missing.items()}
    return Gains(baselines=baselines, peak_share=share, not_measured=reasons)


def _one_line(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))[:_REASON_CHARACTERS]
