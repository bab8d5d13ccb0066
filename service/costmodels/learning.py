"""Training a new version on the history, and promoting it only if it ranks held-out workloads better.

The held-out workloads are those that the model in use never saw. They are split into folds, and each fold is graded
by a challenger that learnt from everything else. If the challengers win, one that learns from everything is stored.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from dataclasses import asdict

from db import costmodels
from db.engine import AWAY, insert_if_absent
from db.models import CostModel
from measure import cores
from service.context import Service
from service.costmodels.current import lineage_of, ranker_of, version_in_use
from service.costmodels.examples import FEWEST_TRIALS, training_data_of
from tuner.backends import get_backend
from tuner.costmodel import Examples
from tuner.costmodel.grading import Grade, grade, is_better
from tuner.costmodel.ranker import Ranker, prior

log = logging.getLogger(__name__)

FEWEST_NEW_WORKLOADS = 3
_FOLDS = 3
_MOST_PLACES = 1000
_MOST_GRADED = 60
_FEWEST_NEW_TRIALS = 96
_GROWTH = 1.2
"""The history must grow by this much between attempts, so that all of them cost a few times what the last one does."""
_FIRST_SECONDS = 5.0
_PERIOD_SECONDS = 60.0


def run(service: Service, stop: threading.Event) -> None:
    """Any number of processes may. Of two that train at once, the first to finish stores its version."""
    pause = _FIRST_SECONDS
    while not stop.wait(pause):
        pause = _PERIOD_SECONDS
        try:
            learn_if_due(service)
        except AWAY:
            log.warning("the database is away, so training waits")
        except Exception:
            log.exception("training the cost model failed, and will be tried again")
            pause *= 30


def learn_if_due(service: Service) -> None:
    with service.read() as session:
        backends = costmodels.backends(session)
    for backend in backends:
        retired = retire_tainted(service, backend)
        with service.read() as session:
            done = costmodels.trials_done(session, backend, get_backend(backend).generator_version)
            before = sum(row.trials_done for row in costmodels.versions(session, backend, lineage_of(backend), 1))
        if retired or done >= max(before + _FEWEST_NEW_TRIALS, before * _GROWTH):
            learn(service, backend)


def retire_tainted(service: Service, backend: str) -> bool:
    """Stop using versions that may have learnt from trials that were since withdrawn. Return whether any had."""
    retired = False
    while True:
        with service.read() as session:
            row = version_in_use(session, backend)
            if row is None or costmodels.withdrawn_trials(session, row.last_trial_id) <= row.withdrawn_trials:
                return retired
            key = backend, row.version
        with service.write() as session:
            session.get_one(CostModel, key).retired = retired = True


def learn(service: Service, backend: str) -> int | None:
    """Return the version that was stored, promoted or not. None if too few workloads are new to judge one by."""
    generator_version = get_backend(backend).generator_version
    with service.read() as session:
        serving, incumbent = version_in_use(session, backend), ranker_of(session, backend)
        seen, last_id = set(serving.workloads if serving else ()), costmodels.last_trial_id(session)
        tasks = costmodels.places(session, backend, generator_version, FEWEST_TRIALS, _MOST_PLACES)
        if len({task.workload_hash for task in tasks} - seen) < FEWEST_NEW_WORKLOADS:
            return None
        datasets = [data for task in tasks if (data := training_data_of(session, task))]
        version = costmodels.last_version(session, backend) + 1
        state = {
            "trials_done": costmodels.trials_done(session, backend, generator_version),
            "last_trial_id": last_id,
            "withdrawn_trials": costmodels.withdrawn_trials(session, last_id),
        }
    hashes = list(dict.fromkeys(data.workload.hash for data in datasets))
    held_out = [key for key in hashes if key not in seen][:_MOST_GRADED]
    if len(held_out) < FEWEST_NEW_WORKLOADS:
        return None
    history = []
    for data in datasets:
        with cores.spare():  # Taken anew each time, so that a board on this host never waits long to time.
            history.append(data.examples())
    new, old = _cross_validate(history, held_out, backend, incumbent)
    promoted = is_better(new, old)
    model = _train(history, backend).saved if promoted else None
    with service.write() as session:
        stored = insert_if_absent(
            session,
            CostModel,
            backend=backend,
            version=version,
            lineage=lineage_of(backend),
            promoted=promoted,
            trials=sum(len(each.rows) for each in history),
            workloads=hashes,
            scores={"challenger": list(map(asdict, new)), "incumbent": list(map(asdict, old))},
            model=model,
            **state,
        )
    if stored:
        log.info("version %s of the %s cost model is %s", version, backend, "promoted" if promoted else "no better")
    return version


def _cross_validate(
    history: Sequence[Examples], held_out: Sequence[str], backend: str, incumbent: Ranker | None
) -> tuple[list[Grade], list[Grade]]:
    new, old = [], []
    for fold in (set(held_out[start::_FOLDS]) for start in range(_FOLDS)):
        challenger = _train([each for each in history if each.workload not in fold], backend)
        new += [grade(challenger, each) for each in history if each.workload in fold]
        old += [grade(incumbent, each) for each in history if each.workload in fold]
    return new, old


def _train(history: Sequence[Examples], backend: str) -> Ranker:
    from tuner.costmodel.training import train

    with cores.spare():
        return train(history, prior(backend))
