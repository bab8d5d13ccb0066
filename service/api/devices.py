"""/v1/devices"""

from functools import partial

from fastapi import APIRouter

from db import devices
from service.api.paging import Page, Window
from service.api.parameters import TheService
from service.views import DeviceView

router = APIRouter(prefix="/v1/devices", tags=["devices"])


@router.get("")
def list_devices(service: TheService, window: Window) -> Page[DeviceView]:
    with service.read() as session:
        busy = devices.busy_ids(session)
        fetch = partial(devices.page, session)
        return window.page(fetch, lambda board: board.id, lambda board: DeviceView.of(board, board.id in busy))
