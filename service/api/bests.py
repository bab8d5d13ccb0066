"""Changing what is served for a workload, and the record of it."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter

from db import analysis, bests
from db.models import Best
from service import promotion
from service.api.access import Caller, User
from service.api.paging import Page, Window
from service.api.parameters import Key, TheService
from service.context import Service
from service.lookup import find_job, find_workload
from service.promotion import Change, ChangeView, Choice, Rollback
from service.views import TrialBrief

router = APIRouter(prefix="/v1", tags=["bests"])


def _apply(service: Service, workload_hash: str, act: Callable[..., Best], change: Any, caller: Caller) -> ChangeView:
    with service.write() as session:
        return ChangeView.of(act(session, find_workload(session, workload_hash), change, caller.name))


@router.get("/workloads/{hash}/bests")
def list_bests(service: TheService, hash: Key, window: Window) -> Page[ChangeView]:
    """Every schedule that has been served, why, and by whose doing. Newest first."""
    with service.read() as session:
        found = bests.page(session, find_workload(session, hash).hash, window.cursor, window.rows)
        return window.page(found, lambda best: best.id, ChangeView.of)


@router.post("/workloads/{hash}/promote")
def promote_best(service: TheService, hash: Key, caller: User, choice: Choice) -> ChangeView:
    """Serve a trial's schedule, or a job's result, until a job finds a faster one."""
    return _apply(service, hash, promotion.promote, choice, caller)


@router.post("/workloads/{hash}/pin")
def pin_best(service: TheService, hash: Key, caller: User, choice: Choice | None = None) -> ChangeView:
    """Keep the served schedule, or the one named, whatever jobs and imports find."""
    return _apply(service, hash, promotion.pin, choice or Choice(), caller)


@router.post("/workloads/{hash}/unpin")
def unpin_best(service: TheService, hash: Key, caller: User, change: Change | None = None) -> ChangeView:
    return _apply(service, hash, promotion.unpin, change or Change(), caller)


@router.post("/workloads/{hash}/rollback")
def roll_back_best(service: TheService, hash: Key, caller: User, change: Rollback | None = None) -> ChangeView:
    """Serve the schedule that was served before this one. Each call goes one further back."""
    return _apply(service, hash, promotion.roll_back, change or Rollback(), caller)


@router.get("/jobs/{id}/finalists")
def list_finalists(service: TheService, id: Key) -> Page[TrialBrief]:
    """What the job's final rounds timed in turns on held-out batches: its own best, the default and the stored best."""
    with service.read() as session:
        finalists = analysis.finalists(session, find_job(session, id).id)
        return Page(items=[TrialBrief.of(trial) for trial in finalists], next=None)
