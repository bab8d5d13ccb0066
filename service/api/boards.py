"""/v1/boards: what workers call. It is no part of the public API, and changes with the release.

Every call but the first is a heartbeat too, so a busy board sends no others.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Header, Request, Response
from sqlalchemy.orm import Session

from db import blobs, devices, rounds, uploads
from db.models import Device, Round
from service.api.access import Board
from service.api.parameters import Key, RowId
from service.context import Service, queue_round, request_step
from service.errors import Forbidden, NotFound
from service.fleet import attaching, health, retries
from service.jobs import ending, leases, placement, reports
from wire.messages import (
    LOAD_HEADER,
    THROTTLING_HEADER,
    Assignment,
    Note,
    Pulse,
    Refusal,
    Reports,
    TrialReport,
    Welcome,
)

router = APIRouter(prefix="/v1/boards", include_in_schema=False)

_LEASE = "/{device_id}/rounds/{round_id}/attempts/{attempt}"
_being_claimed: set[int] = set()
_AT_ONCE = 4
_TURNS = threading.Semaphore(_AT_ONCE)
"""More threads than this only wait for the interpreter, while they hold their jobs' locks."""
_REPORTS_A_SECOND = 20
"""From one class. The boards of a larger one report less often than once a second, and more at a time."""


@dataclass(frozen=True)
class _Call:
    service: Service
    token_id: int | None
    device_id: int
    load: float
    throttling: str | None

    @contextmanager
    def heard(self) -> Iterator[tuple[Session, Device]]:
        with _TURNS, self.service.write() as session:
            device = devices.heard_from(session, self.device_id, self.load, self.throttling)
            if device is None or device.token_id != self.token_id:
                raise Forbidden(f"board {self.device_id} did not attach with this token")
            if device.hold == "revoked":
                raise Forbidden(f"the board {device.name} has been revoked")
            yield session, device

    @contextmanager
    def holding(self, round_id: int, attempt: int) -> Iterator[tuple[Session, Device, Round]]:
        with self.heard() as (session, device):
            yield session, device, leases.hold(session, device, round_id, attempt, self.service.settings.lease_seconds)


async def _call(
    request: Request,
    caller: Board,
    device_id: RowId,
    load: Annotated[float, Header(alias=LOAD_HEADER, ge=0, le=1)] = 0,
    throttling: Annotated[str | None, Header(alias=THROTTLING_HEADER, max_length=500, pattern="^[ -~]+$")] = None,
) -> _Call:
    return _Call(request.app.state.service, caller.token_id, device_id, load, throttling)


Call = Annotated[_Call, Depends(_call)]


@router.post("")
def register(request: Request, caller: Board, fields: Annotated[dict[str, Any], Body()]) -> Welcome:
    return attaching.attach(request.app.state.service, fields, caller.token_id)


@router.post("/{device_id}/heartbeat")
def heartbeat(call: Call) -> Pulse:
    with call.heard() as (session, device):
        return Pulse(work=device.hold is None and rounds.any_for(session, device))


@router.post("/{device_id}/leave")
def leave(call: Call) -> None:
    with call.heard() as (_, device):
        device.state = "offline"


@router.post("/{device_id}/claim")
def claim(call: Call) -> Assignment | None:
    while True:  # A transaction for each try, since one that held two jobs' locks could deadlock.
        with ExitStack() as until_committed, call.heard() as (session, device):
            waiting = [] if device.hold else rounds.next_for(session, device, _AT_ONCE)
            if not waiting:
                return None
            round_ = rounds.lock(session, until_committed.enter_context(_choosing(waiting)))
            if round_ and round_.state == "queued" and leases.can_run(session, device, round_):
                return _lease(call, session, device, round_)


@contextmanager
def _choosing(waiting: Sequence[int]) -> Iterator[int]:
    """The first round that no other thread is claiming. Else all would choose the same, and most choose again."""
    chosen = next((round_id for round_id in waiting if round_id not in _being_claimed), waiting[0])
    _being_claimed.add(chosen)
    try:
        yield chosen
    finally:
        _being_claimed.discard(chosen)


def _lease(call: _Call, session: Session, device: Device, round_: Round) -> Assignment:
    lease_seconds = call.service.settings.lease_seconds
    with session.no_autoflush:
        boards = len(placement.suited_boards(session, round_.task))
    leases.grant(session, device, round_, lease_seconds)
    if boards > 1 and (round_.kind, round_.attempt) == ("search", 1):
        request_step(session, round_.task)  # The next board to come free should find a round waiting.
    return leases.assignment_of(session, round_, min(max(1, boards / _REPORTS_A_SECOND), lease_seconds / 3))


@router.get(f"{_LEASE}/blobs/{{digest}}")
def download(call: Call, round_id: RowId, attempt: RowId, digest: Key) -> Response:
    with call.holding(round_id, attempt) as (session, _, round_):
        upload = round_.task.workload.upload_digest
        is_named = digest in (round_.task.control_digest, *(trial.bundle_digest for trial in round_.trials))
        if not is_named and not (upload and uploads.has_piece(session, upload, digest)):
            raise NotFound(f"round {round_id} has no bundle {digest}")
        try:
            return Response(blobs.get(session, digest), media_type="application/octet-stream")
        except blobs.MissingBlob as error:
            raise NotFound(str(error)) from None  # The board then gives the round up, with this reason.


@router.post(f"{_LEASE}/reports")
def report(call: Call, round_id: RowId, attempt: RowId, found: Reports, waiting_for: Note = "") -> None:
    """With no reports, it only renews the lease."""
    with call.holding(round_id, attempt) as (session, device, round_):
        round_.waiting_for = waiting_for or None
        _record(session, device, round_, found)


@router.post(f"{_LEASE}/release")
def release(call: Call, round_id: RowId, attempt: RowId, found: Reports, go_on: bool = False) -> Assignment | None:
    """The board has finished the stage, or is leaving.

    With `go_on` it gets its next stage: the timing of what it has just built, if that is for its own class, or a claim.
    """
    with call.holding(round_id, attempt) as (session, device, round_):
        _record(session, device, round_, found)
        if round_.state == "leased":
            stays = go_on and device.hold is None
            leases.hand_back(session, round_, wake=not stays)
            if device.role == "build" and any(one.bundle for one in found):
                device.failures = 0  # A board's count ends when it times something.
            if stays and round_.state == "queued":
                if leases.can_run(session, device, round_):
                    return _lease(call, session, device, round_)
                queue_round(session, round_)
        if round_.state == "done":
            health.note_measured(session, device, round_, call.service.settings.max_drift)
    return claim(call) if go_on else None


@router.post(f"{_LEASE}/refuse")
def refuse(call: Call, round_id: RowId, attempt: RowId, refusal: Refusal) -> None:
    with call.holding(round_id, attempt) as (session, device, round_):
        reason = reports.storable(refusal.reason)
        if refusal.bad_input or not retries.try_elsewhere(session, device, round_, reason):
            ending.fail(session, round_.task, reason, refusal.bad_input, keep=not refusal.bad_input)


def _record(session: Session, device: Device, round_: Round, found: list[TrialReport]) -> None:
    """A board that cannot build or time a task's default may be the one at fault, so another board tries first."""
    failed = [one for one in found if one.failure]
    is_vital = round_.kind == "opening" or (round_.kind == "final" and len(failed) == len(round_.trials))
    if is_vital and failed and (failure := failed[0].failure):
        reports.record(session, device, round_, [one for one in found if not one.failure])
        if retries.try_elsewhere(session, device, round_, reports.storable(f"{failure.status}: {failure.detail}")):
            return
    reports.record(session, device, round_, found)
