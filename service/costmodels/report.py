"""How well the models rank workloads that they never saw."""

from __future__ import annotations

import statistics
from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel
from sqlalchemy.orm import Session

from db import costmodels
from db.models import CostModel, Task
from service.cache import LruCache
from service.costmodels.current import lineage_of, ranker_of, version_in_use
from service.costmodels.examples import FEWEST_TRIALS, training_data_of
from service.views import copied
from tuner.backends import BACKENDS, get_backend
from tuner.costmodel.grading import Grade, grade
from tuner.costmodel.ranker import Ranker, prior

_MOST_LISTED = 20
_grades = LruCache[Grade](1000)


class VersionView(BaseModel):
    """Both correlations are means over the same held-out workloads."""

    version: int
    state: Literal["promoted", "rejected", "retired"]
    workloads: int
    trials: int
    rank_correlation: float
    incumbent_rank_correlation: float
    created_at: datetime

    @classmethod
    def of(cls, row: CostModel) -> Self:
        new, old = (
            statistics.mean(each["rank_correlation"] for each in row.scores[side])
            for side in ("challenger", "incumbent")
        )
        state = "retired" if row.retired else "promoted" if row.promoted else "rejected"
        scores = {"rank_correlation": new, "incumbent_rank_correlation": old}
        return cls(**copied(row, cls, state=state, workloads=len(row.workloads), **scores))


class CostModelView(BaseModel):
    backend: str
    in_use: Literal["prior", "trained", "none"]
    version: int | None
    held_out: list[Grade]
    """From when it was trained: each workload, graded by a model that was trained likewise but without it."""
    tuned_since: list[Grade]
    """The latest workloads of this service that it has not learnt from."""
    versions: list[VersionView]


def report(session: Session) -> list[CostModelView]:
    backends = {*costmodels.backends(session), *(name for name in BACKENDS if prior(name))}
    return [_view(session, backend) for backend in sorted(backends)]


def _view(session: Session, backend: str) -> CostModelView:
    row, ranker = version_in_use(session, backend), ranker_of(session, backend)
    seen = set(row.workloads if row else ())
    tasks = costmodels.places(session, backend, get_backend(backend).generator_version, FEWEST_TRIALS, _MOST_LISTED)
    grades = (_grade(session, task, ranker) for task in tasks if ranker and task.workload_hash not in seen)
    return CostModelView(
        backend=backend,
        in_use="trained" if row else "prior" if ranker else "none",
        version=row.version if row else None,
        held_out=row.scores["challenger"] if row else ranker.notes.get("held_out", []) if ranker else [],
        tuned_since=[each for each in grades if each],
        versions=list(map(VersionView.of, costmodels.versions(session, backend, lineage_of(backend), _MOST_LISTED))),
    )


def _grade(session: Session, task: Task, ranker: Ranker) -> Grade | None:
    if (data := training_data_of(session, task)) is None:
        return None
    key = ranker.digest, task.workload_hash, task.device_class, task.threads, hash(tuple(data.speeds.items()))
    return _grades.get(key, lambda: grade(ranker, data.examples()))
