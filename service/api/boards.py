"""/v1/boards: what workers call. It is no part of the public API, and changes with the release."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Body, Response
from sqlalchemy.orm import Session

from db import blobs, devices
from db.models import Device, Round
from ragtune.errors import InputError
from ragtune.version import VERSION
from service.api.parameters import Key, RowId, TheService
from service.context import Service, wake_board
from service.errors import NotFound
from service.jobs import ending, leases, reports
from service.jobs.submit import plan_waiting
from tuner.backends import get_backend
from wire.broker import board_queue
from wire.messages import Assignment, Refusal, Registration, Stored, TrialReport, Welcome

router = APIRouter(prefix="/v1/boards", include_in_schema=False)

_LEASE = "/rounds/{round_id}/attempts/{attempt}"


@router.post("")
def register(service: TheService, board: Registration) -> Welcome:
    target = board.target
    if (board.version, board.generator_version) != (VERSION, get_backend(target.backend).generator_version):
        raise InputError(f"this board's ragtune {board.version} is not the service's: install the same {VERSION} on it")
    with service.write() as session:
        facts = board.model_dump(mode="json", exclude={"generator_version"})
        device = devices.register(session, backend=target.backend, device_class=target.device_class, **facts)
        wake_board(session, device.device_class)
    plan_waiting(service)
    return Welcome(
        device_id=device.id,
        broker_url=service.broker_url,
        queue=board_queue(device.device_class),
        heartbeat_seconds=service.settings.lease_seconds / 5,
    )


def _mark(session: Session, device_id: int, state: str) -> Device:
    if device := devices.mark(session, device_id, state):
        return device
    raise NotFound(f"there is no board {device_id}: register again")


@router.post("/{device_id}/heartbeat")
def heartbeat(service: TheService, device_id: RowId) -> None:
    with service.write() as session:
        _mark(session, device_id, "online")


@router.post("/{device_id}/leave")
def leave(service: TheService, device_id: RowId) -> None:
    with service.write() as session:
        _mark(session, device_id, "offline")


@router.post("/{device_id}/claim")
def claim(service: TheService, device_id: RowId) -> Assignment | None:
    with service.write() as session:
        return leases.claim(session, _mark(session, device_id, "online"), service.settings.lease_seconds)


@contextmanager
def _holding(service: Service, round_id: int, attempt: int) -> Iterator[tuple[Session, Round]]:
    with service.write() as session:
        yield session, leases.hold(session, round_id, attempt, service.settings.lease_seconds)


@router.post(f"{_LEASE}/renew")
def renew(service: TheService, round_id: RowId, attempt: RowId) -> None:
    with _holding(service, round_id, attempt):
        pass


@router.post(f"{_LEASE}/blobs")
def upload(service: TheService, round_id: RowId, attempt: RowId, data: Annotated[bytes, Body()]) -> Stored:
    with _holding(service, round_id, attempt) as (session, _):
        return Stored(digest=blobs.put(session, data))


@router.get(f"{_LEASE}/blobs/{{digest}}")
def download(service: TheService, round_id: RowId, attempt: RowId, digest: Key) -> Response:
    with _holding(service, round_id, attempt) as (session, round_):
        if digest not in (round_.task.control_digest, *(trial.bundle_digest for trial in round_.trials)):
            raise NotFound(f"round {round_id} has no bundle {digest}")
        return Response(blobs.get(session, digest), media_type="application/octet-stream")


@router.post(f"{_LEASE}/reports")
def report(service: TheService, round_id: RowId, attempt: RowId, found: list[TrialReport]) -> None:
    with _holding(service, round_id, attempt) as (session, round_):
        reports.record(session, round_, found)


@router.post(f"{_LEASE}/release")
def release(service: TheService, round_id: RowId, attempt: RowId) -> None:
    """The board has finished the stage, or is leaving."""
    with _holding(service, round_id, attempt) as (session, round_):
        leases.hand_back(session, round_)


@router.post(f"{_LEASE}/refuse")
def refuse(service: TheService, round_id: RowId, attempt: RowId, refusal: Refusal) -> None:
    with _holding(service, round_id, attempt) as (session, round_):
        ending.fail(session, round_.task, refusal.reason, refusal.bad_input)
