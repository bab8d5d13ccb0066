"""The model that jobs and predictions use now."""

from __future__ import annotations

from sqlalchemy.orm import Session

from db import costmodels
from db.models import CostModel, DeviceRates
from tuner.backends import get_backend
from tuner.costmodel.ranker import Ranker, prior
from tuner.trial import Rates

_loaded: dict[str, tuple[tuple[int, float], Ranker]] = {}


def lineage_of(backend: str) -> str:
    shipped = prior(backend)
    return f"{get_backend(backend).generator_version}/{shipped.digest if shipped else 'none'}"


def version_in_use(session: Session, backend: str) -> CostModel | None:
    """None while the prior is."""
    return costmodels.in_use(session, backend, lineage_of(backend))


def ranker_of(session: Session, backend: str) -> Ranker | None:
    """None for a back end that has neither a prior nor a promoted version."""
    row = version_in_use(session, backend)
    if row is None:
        return prior(backend)
    found = _loaded.get(backend)
    if found is None or found[0] != (row.version, row.created_at):
        assert row.model is not None
        found = _loaded[backend] = (row.version, row.created_at), Ranker(row.model)
    return found[1]


def rates_of(session: Session, device_class: str) -> Rates | None:
    row = session.get(DeviceRates, device_class)
    return Rates(row.multiply_adds, row.read_bytes) if row else None
