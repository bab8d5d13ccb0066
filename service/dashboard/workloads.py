"""What the pages of workloads show."""

from typing import Annotated, Any

from fastapi import APIRouter, Query
from sqlalchemy.orm import Session

from db import analysis, bests, finding, workloads
from db.models import Best, Trial
from ragtune.errors import InputError
from service import lengths, promotion, results
from service.api.parameters import Key, TheService
from service.api.workloads import row_maker
from service.dashboard.differences import mark_differences
from service.dashboard.parameters import Limit, Offset, Words
from service.dashboard.schedules import default_and_help
from service.dashboard.usage import call_of
from service.lookup import find_workload
from service.policies import task_policy
from service.promotion import ChangeView
from service.views import TrialBrief, board_of, gains_of

router = APIRouter(prefix="/workloads")

_CHANGES = 200
_RESULTS = 30
_Side = Annotated[str, Query(pattern=r"^(default|[0-9]{1,18})$")]


@router.get("")
def find_workloads(
    service: TheService, q: Words = "", kernels: bool = False, offset: Offset = 0, limit: Limit = 25
) -> dict[str, Any]:
    with service.read() as session:
        found = finding.workloads(session, limit + 1, text=q, offset=offset, kernels=kernels)
        items = list(map(row_maker(session, found), found[:limit]))
        return {"items": items, "more": len(found) > limit}


@router.get("/{hash}")
def describe_workload(service: TheService, hash: Key) -> dict[str, Any]:
    with service.read() as session:
        stored = find_workload(session, hash)
        served = bests.by_place(bests.of_workload(session, stored.hash))
        changes = bests.page(session, stored.hash, None, _CHANGES)
        choices = {best.trial_id for best in (*served, *changes)}
        choices.update(analysis.results_of(session, stored.hash, _RESULTS))
        return {
            "hash": stored.hash,
            "operator": stored.operator,
            "model_name": finding.model_names(session, [stored]).get(stored.hash),
            "lengths": lengths.describe(workloads.parsed(stored)),
            "served": [_served(session, best) for best in served],
            "changes": [ChangeView.of(best) for best in changes],
            "choices": [TrialBrief.of(trial) for trial in analysis.with_ids(session, choices)],
            "call": call_of(session, served[0].trial) if served else None,
        }


@router.get("/{hash}/compare")
def compare_schedules(service: TheService, hash: Key, a: _Side, b: _Side) -> dict[str, Any]:
    """Each side is a trial's id, or `default`: the default schedule that the other side was timed against."""
    with service.read() as session:
        workload = find_workload(session, hash)
        trials = [None if side == "default" else promotion.trial_of(session, workload, int(side)) for side in (a, b)]
        if not (known := trials[0] or trials[1]):
            raise InputError("at least one of the two schedules must be a trial's")
        policy = task_policy(known.task)
        default, helps = default_and_help(session, known.task)
        one, other = (trial.schedule if trial else default for trial in trials)
        tasks = [(trial or known).task for trial in trials]
        nests = mark_differences(policy.loop_nest(tasks[0], one), policy.loop_nest(tasks[1], other))
        names = sorted({*one, *other}, key=lambda name: (one.get(name) == other.get(name), name))
        return {
            "a": _side(trials[0], known) | {"nest": nests[0]},
            "b": _side(trials[1], known) | {"nest": nests[1]},
            "knobs": [
                {"name": name, "a": one.get(name), "b": other.get(name), "help": helps.get(name)} for name in names
            ],
        }


def _served(session: Session, best: Best) -> dict[str, Any]:
    can_roll_back = not best.pinned and promotion.predecessor(session, best) is not None
    rewrites = task_policy(best.trial.task).rewrites(best.trial.task, best.trial.schedule)
    standing = {"stale": results.is_stale(best), "can_roll_back": can_roll_back, "rewrites": rewrites}
    return ChangeView.of(best).model_dump() | standing | gains_of(best.trial)


def _side(trial: Trial | None, known: Trial) -> dict[str, Any]:
    if trial is None:
        return {"trial": None, "seconds": known.control_seconds, "speedup": 1.0, **board_of(known)}
    brief = TrialBrief.of(trial).model_dump() | {"objection": promotion.objection_to(trial)}
    return {"trial": brief, "seconds": trial.seconds, "speedup": trial.speedup, **board_of(trial)}
