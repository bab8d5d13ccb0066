"""/v1/devices"""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from sqlalchemy.orm import Session

from db import devices, rounds
from db.models import Device
from service.api.access import Admin
from service.api.paging import Page, Window
from service.api.parameters import Key, TheService
from service.errors import Conflict, NotFound
from service.fleet import health, revoking
from service.views import ControlTimingView, DeviceView, hold_of

router = APIRouter(prefix="/v1/devices", tags=["devices"])

Withdraw = Annotated[bool, Query(description="Also stop serving, and learning from, what the board built or timed.")]


class RevokedDevice(DeviceView):
    trials_withdrawn: int


def _find(session: Session, name: str) -> Device:
    if device := devices.by_name(session, name):
        return device
    raise NotFound(f"there is no board {name!r}")


def _view(session: Session, device: Device) -> DeviceView:
    return DeviceView.of(device, bool(rounds.held_by(session, device.id)))


@router.get("")
def list_devices(service: TheService, window: Window) -> Page[DeviceView]:
    with service.read() as session:
        busy = devices.busy_ids(session)
        found = devices.page(session, window.cursor, window.rows)
        return window.page(found, lambda board: board.id, lambda board: DeviceView.of(board, board.id in busy))


@router.get("/{name:path}/controls")
def list_control_timings(service: TheService, name: Key, window: Window) -> Page[ControlTimingView]:
    """What the default schedule took on this board in each search round, newest first."""
    with service.read() as session:
        found = devices.control_page(session, _find(session, name).id, window.cursor, window.rows)
        return window.page(found, lambda timing: timing.id, ControlTimingView.of)


@router.post("/{name:path}/drain")
def drain_device(service: TheService, caller: Admin, name: Key) -> DeviceView:
    """The board finishes the stage in hand, and gets no more work until it is resumed."""
    with service.write() as session:
        device = devices.lock(session, _find(session, name).id)
        health.drain(session, device, caller.name)
        return _view(session, device)


@router.post("/{name:path}/resume")
def resume_device(
    service: TheService, caller: Admin, name: Key, expected_hold: Literal["drained", "quarantined"] | None = None
) -> DeviceView:
    """End a drain or a quarantine. With `expected_hold`, it is a 409 if the board has another hold or none."""
    with service.write() as session:
        device = devices.lock(session, _find(session, name).id)
        if expected_hold not in (None, hold := hold_of(device)):
            raise Conflict(f"the board {device.name} is now {hold or 'in service'}, not {expected_hold}")
        health.resume(session, device)
        return _view(session, device)


@router.post("/{name:path}/revoke")
def revoke_device(service: TheService, caller: Admin, name: Key, withdraw: Withdraw = False) -> RevokedDevice:
    """Cut the board off. This revokes its token, and so any other board that shares it."""
    with service.read() as session:
        device_id = _find(session, name).id
    revoking.revoke_board(service, device_id, caller.name)
    count = revoking.withdraw(service, device_id) if withdraw else 0
    with service.read() as session:
        return RevokedDevice(**dict(_view(session, _find(session, name))), trials_withdrawn=count)
