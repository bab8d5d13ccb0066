"""Boards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session

from db.clock import Now
from db.engine import insert_if_absent
from db.models import Device, Round


def register(session: Session, name: str, **facts: Any) -> Device:
    """A board that comes back under its name keeps its row, and so its history."""
    facts |= {"state": "online", "last_seen_at": Now()}
    if not insert_if_absent(session, Device, name=name, **facts):
        session.execute(update(Device).where(Device.name == name).values(**facts))
    return session.scalars(select(Device).where(Device.name == name)).one()


def mark(session: Session, device_id: int, state: str) -> Device | None:
    statement = update(Device).where(Device.id == device_id).values(state=state, last_seen_at=Now())
    return session.scalar(statement.returning(Device))


def _silent(seconds: float) -> ColumnElement[bool]:
    return (Device.state == "online") & (Device.last_seen_at < Now() - seconds)


def any_silent(session: Session, seconds: float) -> bool:
    return session.scalar(select(Device.id).where(_silent(seconds)).limit(1)) is not None


def mark_silent_offline(session: Session, seconds: float) -> None:
    session.execute(update(Device).where(_silent(seconds)).values(state="offline"))


def named(session: Session, name: str) -> Sequence[Device]:
    """The board of this name, or else the boards of this class."""
    board = session.scalars(select(Device).where(Device.name == name)).all()
    return board or session.scalars(select(Device).where(Device.device_class == name).order_by(Device.id)).all()


def online(session: Session, device_class: str | None = None) -> Sequence[Device]:
    query = select(Device).where(Device.state == "online").order_by(Device.id)
    return session.scalars(query.where(Device.device_class == device_class) if device_class else query).all()


def busy_ids(session: Session) -> set[int | None]:
    return set(session.scalars(select(Round.device_id).where(Round.state == "leased")))


def classes(session: Session) -> Sequence[str]:
    return session.scalars(select(Device.device_class).distinct().order_by(Device.device_class)).all()


def page(session: Session, after: int | None, limit: int) -> Sequence[Device]:
    return session.scalars(select(Device).where(Device.id > (after or 0)).order_by(Device.id).limit(limit)).all()
