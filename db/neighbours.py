"""Ranking an operator's served bests by how near their shapes are to a workload's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json
from sqlalchemy import ColumnElement, Select, Text, bindparam, cast, func, select, true
from sqlalchemy.orm import Session

from db import workloads
from db.models import Best, Workload

LIMIT = 500
"""The most recently tuned, among which the nearest is looked for."""

_MOST_KEPT = 200


class Neighbour(NamedTuple):
    best_id: int
    device_class: str
    threads: int


@dataclass(frozen=True)
class _Candidates:
    stamp: tuple[Any, ...]
    neighbours: list[Neighbour]
    profiles: np.ndarray[Any, Any]


def _recent(condition: ColumnElement[bool]) -> Select[Any, Any, Any, Any]:
    place = (Best.workload_hash, Best.device_class, Best.threads)
    latest = select(func.max(Best.id).label("id"), *place).where(_OF_OPERATOR, condition, ~Best.withdrawn)
    served = latest.group_by(*place).order_by(func.max(Best.id).desc()).limit(LIMIT).subquery()
    # As text, since parsing all the profiles in one call is several times faster than parsing each.
    profile = select(cast(Workload.profile, Text)).where(Workload.hash == served.c.workload_hash).scalar_subquery()
    return select(served.c.id, served.c.device_class, served.c.threads, profile).order_by(served.c.id.desc())


_OF_OPERATOR = Best.operator_hash == bindparam("operator_hash")
_RECENT, _RECENT_OF_CLASS = _recent(true()), _recent(Best.device_class == bindparam("device_class"))
_STAMP = select(func.count(), func.count().filter(Best.withdrawn), func.max(Best.created_at)).where(_OF_OPERATOR)
"""A best is only ever added or withdrawn, so any change, by any process, changes this."""

_kept: dict[tuple[Any, ...], _Candidates] = {}


def ranked(session: Session, workload: Workload, device_class: str | None = None) -> list[Neighbour]:
    """Nearest first; of two as near, the newer."""
    found = _candidates(session, workload.operator_hash, device_class)
    return [found.neighbours[at] for at in workloads.nearest_first(workload, found.profiles)]


def _candidates(session: Session, operator_hash: str, device_class: str | None) -> _Candidates:
    connection, asked = session.connection(), {"operator_hash": operator_hash, "device_class": device_class}
    key, stamp = (connection.engine.url, operator_hash, device_class), tuple(connection.execute(_STAMP, asked).one())
    found = _kept.get(key)
    if found is None or found.stamp != stamp:
        rows = connection.execute(_RECENT_OF_CLASS if device_class else _RECENT, asked).all()
        profiles = np.array(from_json(f"[{','.join(row[3] for row in rows)}]"))
        if len(_kept) >= _MOST_KEPT:
            _kept.clear()
        found = _kept[key] = _Candidates(stamp, [Neighbour(*row[:3]) for row in rows], profiles)
    return found
