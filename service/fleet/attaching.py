"""Registering a board."""

from __future__ import annotations

import logging
import socket
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from sqlalchemy.orm import Session

from db import devices
from db.clock import now
from db.models import Device, Token
from ragtune.errors import InputError
from ragtune.limits import MAX_BOARDS_FOR_A_TOKEN
from ragtune.validation import explain
from ragtune.version import VERSION
from service.context import Service, wake_board
from service.errors import Forbidden
from service.fleet import logins
from service.jobs.submit import plan_waiting
from tuner.backends import get_backend
from wire import broker
from wire.messages import Registration, Welcome

log = logging.getLogger(__name__)


def attach(service: Service, fields: Mapping[str, Any], token_id: int | None) -> Welcome:
    board = _admit(service, fields)
    with service.write() as session:
        device = _register(session, board, session.get(Token, token_id) if token_id else None)
        wake_board(session, device.device_class)
    broker_url = logins.grant(service, device)
    plan_waiting(service)
    log.info("%s attached", device.name, extra={"device": device.name, "device_class": device.device_class})
    return Welcome(
        device_id=device.id,
        name=device.name,
        device_class=device.device_class,
        broker_url=broker_url,
        queue=broker.board_queue(device.device_class),
        heartbeat_seconds=service.settings.lease_seconds / 5,
    )


def _admit(service: Service, fields: Mapping[str, Any]) -> Registration:
    # The version comes first, since another release's other fields may differ.
    advice = f"install ragtune {VERSION} on it, from the same checkout, wheel or URL as the service's"
    if fields.get("version") != VERSION:
        raise InputError(f"this board has ragtune {fields.get('version')!s:.40} and the service {VERSION}: {advice}")
    try:
        board = Registration.model_validate(fields)
    except ValidationError as error:
        raise InputError(explain(error.errors())) from None
    backend = get_backend(board.target.backend)
    backend.check_target(board.target)
    if board.generator_version != backend.generator_version:
        raise InputError(f"this board's code generator is not the service's: {advice}")
    if not broker.is_redis(service.broker_url) and board.host != socket.gethostname():
        raise InputError(
            "a board on another machine needs Redis, and this service's broker is a folder: "
            "start the service with RAGTUNE_BROKER_URL=redis://..."
        )
    return board


def _register(session: Session, board: Registration, token: Token | None) -> Device:
    """A board that comes back under its name keeps its row, and so its history and any hold on it."""
    facts = board.model_dump(mode="json", exclude={"name", "name_was_chosen", "host", "generator_version"})
    facts["backend"] = board.target.backend
    facts["device_class"] = devices.BUILDERS if board.role == "build" else board.target.device_class
    facts["token_id"] = token and token.id
    device = devices.register(session, board.name, **facts)
    if _is_anothers(session, device, token) and not board.name_was_chosen:
        device = devices.register(session, f"{board.name}-{token.name if token else 'local'}"[:200], **facts)
    if _is_anothers(session, device, token):
        raise InputError(f"the name {device.name} belongs to another token's board: give --name, or revoke that token")
    if (was := _kind(device.role, device.timing)) != _kind(board.role, board.timing):
        # Its stored trials take their label from this row.
        raise InputError(f"the name {device.name} belongs to {was}: give another with --name")
    if token and len(devices.ids_of_token(session, token.id)) > MAX_BOARDS_FOR_A_TOKEN:
        raise InputError(f"one token can attach {MAX_BOARDS_FOR_A_TOKEN} boards: create another")
    if device.hold == "revoked":
        if device.token_id == facts["token_id"]:
            raise Forbidden(f"the board {device.name} has been revoked")
        device.hold = device.hold_reason = device.held_at = None
    for name, value in facts.items():
        setattr(device, name, value)
    device.state, device.last_seen_at = "online", now(session)
    return device


def _kind(role: str, timing: str) -> str:
    return "a worker that only builds" if role == "build" else f"a board whose times are {timing}"


def _is_anothers(session: Session, device: Device, token: Token | None) -> bool:
    if device.token_id == (token and token.id):
        return False
    if device.token_id is None:
        return device.state == "online"
    return session.get_one(Token, device.token_id).revoked_at is None
