"""Boards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, bindparam, select, update
from sqlalchemy.orm import Session

from db.clock import Now, now
from db.engine import insert_if_absent
from db.models import ControlTiming, Device, Round

BUILDERS = "builder"
"""In place of a class, for workers that only build."""

_TIMES = Device.role != "build"
_IN_SERVICE = (Device.state == "online") & Device.hold.is_(None)
_USABLE = _IN_SERVICE & _TIMES
_HOLDERS = select(Round.device_id).where(Round.state == "leased")
_CLASS_OF = (
    select(Device.device_class)
    .where((Device.name == bindparam("name")) | (Device.device_class == bindparam("name")), _TIMES)
    .order_by(Device.name != bindparam("name"))
    .limit(1)
)
_HEARD = (
    update(Device)
    .where(Device.id == bindparam("board"))
    .values(state="online", last_seen_at=Now(), load=bindparam("share"), throttling=bindparam("slowed"))
    .returning(Device)
    .execution_options(synchronize_session=False)
)


def register(session: Session, name: str, **facts: Any) -> Device:
    """The locked row of this name, which is made from `facts` if there is none."""
    insert_if_absent(session, Device, name=name, state="online", last_seen_at=now(session), **facts)
    return session.scalars(select(Device).where(Device.name == name).with_for_update(key_share=True)).one()


def lock(session: Session, device_id: int) -> Device:
    return session.get_one(Device, device_id, with_for_update={"key_share": True}, populate_existing=True)


def heard_from(session: Session, device_id: int, load: float, throttling: str | None = None) -> Device | None:
    """This locks the row too."""
    return session.scalar(_HEARD, {"board": device_id, "share": load, "slowed": throttling})


def _silent(seconds: float) -> ColumnElement[bool]:
    return (Device.state == "online") & (Device.last_seen_at < Now() - seconds)


def any_silent(session: Session, seconds: float) -> bool:
    return session.scalar(select(Device.id).where(_silent(seconds)).limit(1)) is not None


def mark_silent_offline(session: Session, seconds: float) -> None:
    silent = select(Device.id).where(_silent(seconds)).with_for_update(key_share=True, skip_locked=True)
    session.execute(update(Device).where(Device.id.in_(silent)).values(state="offline"))


def by_name(session: Session, name: str) -> Device | None:
    return session.scalar(select(Device).where(Device.name == name))


def named(session: Session, name: str) -> Sequence[Device]:
    """The board of this name, or else the boards of this class."""
    if (board := by_name(session, name)) and board.role != "build":
        return [board]
    return session.scalars(select(Device).where(Device.device_class == name, _TIMES).order_by(Device.id)).all()


def class_of(session: Session, name: str) -> str | None:
    """The class of the board of this name, or else this name if it is a class's."""
    return session.scalar(_CLASS_OF, {"name": name})


def usable(session: Session) -> Sequence[Device]:
    """Those that are online and may be given rounds to time."""
    return session.scalars(select(Device).where(_USABLE).order_by(Device.id)).all()


def in_service(session: Session) -> Sequence[Device]:
    """The usable boards, and the workers that only build."""
    return session.scalars(select(Device).where(_IN_SERVICE).order_by(Device.id)).all()


def builders_for(session: Session, device_class: str, board_id: int | None = None) -> Sequence[Device]:
    """The workers that may build for this class, or this one board of it. None do for boards that build themselves."""
    needy = select(Device.target).where(_USABLE, Device.device_class == device_class, Device.role == "measure")
    target = session.scalar((needy if board_id is None else needy.where(Device.id == board_id)).limit(1))
    return [worker for worker in in_service(session) if target["arch"] in worker.builds_for] if target else []


def usable_ids(session: Session, device_class: str, cpus: int = 1) -> set[int]:
    return set(
        session.scalars(select(Device.id).where(_USABLE, Device.device_class == device_class, Device.cpus >= cpus))
    )


def any_idle(session: Session, device_class: str) -> bool:
    query = select(Device.id).where(_IN_SERVICE, Device.device_class == device_class, Device.id.not_in(_HOLDERS))
    return session.scalar(query.limit(1)) is not None


def busy_ids(session: Session) -> set[int | None]:
    return set(session.scalars(_HOLDERS))


def quarantined(session: Session) -> Sequence[Device]:
    return session.scalars(select(Device).where(Device.hold.in_(("failing", "drifting")))).all()


def ids_of_token(session: Session, token_id: int) -> Sequence[int]:
    return session.scalars(select(Device.id).where(Device.token_id == token_id).order_by(Device.id)).all()


def classes(session: Session) -> Sequence[str]:
    return session.scalars(select(Device.device_class).where(_TIMES).distinct().order_by(Device.device_class)).all()


def page(session: Session, after: int | None, limit: int) -> Sequence[Device]:
    return session.scalars(select(Device).where(Device.id > (after or 0)).order_by(Device.id).limit(limit)).all()


def first_control_seconds(session: Session, device: Device, subject: str, count: int) -> Sequence[float]:
    query = select(ControlTiming.seconds).where(ControlTiming.device_id == device.id, ControlTiming.subject == subject)
    return session.scalars(query.order_by(ControlTiming.id).limit(count)).all()


def forget_first_controls(session: Session, device: Device) -> None:
    """The timings stay on record, but later ones are not compared with them."""
    session.execute(update(ControlTiming).where(ControlTiming.device_id == device.id).values(subject=""))


def control_page(session: Session, device_id: int, before: int | None, limit: int) -> Sequence[ControlTiming]:
    """Newest first."""
    query = select(ControlTiming).where(ControlTiming.device_id == device_id).order_by(ControlTiming.id.desc())
    return session.scalars((query if before is None else query.where(ControlTiming.id < before)).limit(limit)).all()
