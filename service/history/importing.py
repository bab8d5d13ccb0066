"""Adding an export to this service's history. A job is known by its id, so a second import adds nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field
from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from db import bests, blobs, events, history, jobs, withdrawal, workloads
from db.engine import insert_if_absent
from db.models import Best, Device, Job, Round, Task, Trial, Workload
from ragtune import files
from service.context import Service
from service.history.reading import Export, WholeJob, read
from service.history.records import BestRecord, DeviceRecord, TrialRecord
from service.jobs.spaces import trial_of
from tuner.trial import Measurement

_AT_ONCE = 5000


class Imported(BaseModel):
    """What was added, and what the file holds that is not here even so."""

    workloads: int = 0
    devices: int = 0
    jobs: int = 0
    trials: int = 0
    binaries: int = 0
    bests: int = 0
    skipped_trials: Annotated[int, Field(description="Pruned here, from jobs that are here.")] = 0
    skipped_changes: Annotated[
        int, Field(description="Pins, promotions and rollbacks, where this service has made other changes.")
    ] = 0


def import_history(service: Service, data: bytes, name: str, actor: str) -> Imported:
    """A faulty file adds nothing. Jobs are stored one at a time, and an import that is cut short can be repeated."""
    text, added = files.decode(files.unpacked(data, name), name), Imported()
    new_jobs: set[str] = set()
    for _ in read(text, name):  # The whole file is checked before any of it is stored.
        pass
    for export, job in read(text, name):
        if job:
            with service.write() as session:
                _Importer(session, export, added, new_jobs).add_job(job)
            continue
        for lineage in export.lineages():
            with service.write() as session:
                _Importer(session, export, added, new_jobs).add_bests(lineage, actor)
    return added


class _Importer:
    def __init__(self, session: Session, export: Export, added: Imported, new_jobs: set[str]) -> None:
        """`new_jobs` are the ids of those that this import has added so far."""
        self._session, self._export, self._added, self._new_jobs = session, export, added, new_jobs

    def add_job(self, whole: WholeJob) -> None:
        session, record = self._session, whole.record
        for workload in dict.fromkeys([whole.workload, *whole.by_task]):
            if session.get(Workload, workload.hash) is None:
                workloads.put(session, workload)
                self._added.workloads += 1
        columns = record.model_dump(exclude={"type", "labels", "tasks"})
        if not insert_if_absent(session, Job, request_digest="", **columns):
            theirs = Counter[history.TrialKey]((trial.role, trial.number, trial.finished_at) for trial in whole.trials)
            self._added.skipped_trials += (theirs - history.trial_keys(session, record.id)).total()
            return
        job = jobs.lock(session, record.id)
        jobs.set_labels(job, record.labels)
        for task in record.tasks:
            self._put_binary(task.control_digest)
            fields = task.model_dump(mode="json", exclude={"baseline_trial_id", "best_trial_id", "part"})
            fields |= task.part.model_dump() if task.part else {"workload_hash": job.workload_hash}
            job.tasks.append(Task(device_class=task.target.device_class, **fields))
        session.flush()
        self._add_trials(job, whole.trials)
        # A result may be another job's trial, which a prune could take.
        for stored_workload in history.workloads_of(job):
            bests.lock(session, stored_workload.hash)
        for stored, task in zip(job.tasks, record.tasks, strict=True):
            stored.best_trial = self._find(task.best_trial_id)
            stored.baseline_trial = self._find(task.baseline_trial_id)
        events.add_change(session, job)
        self._new_jobs.add(job.id)
        self._added.jobs += 1
        self._added.trials += len(whole.trials)

    def add_bests(self, lineage: Sequence[BestRecord], actor: str) -> None:
        """One place's rows. They are added as they are if nothing else has happened at that place here.

        Otherwise only the last is, and only if it is better than what is served, and that is not pinned.
        """
        bests.lock(self._session, self._export.place_of(lineage[0].trial_id, is_baseline=False)[0])
        self._merge(lineage, actor)
        self._added.skipped_changes += self._is_skipped(lineage[-1])

    def _is_skipped(self, last: BestRecord) -> bool:
        """Whether it is a person's change that is neither on record here nor in effect."""
        if last.reason in ("final", "partial", "import"):
            return False
        if (trial := self._find(last.trial_id)) is None:
            return True
        served = bests.at(self._session, trial.task)
        recorded = {(best.created_at, best.reason, best.trial_id) for best in bests.lineage(self._session, trial.task)}
        is_in_effect = served and (served.trial_id, served.pinned) == (trial.id, last.pinned)
        return not is_in_effect and (last.created_at, last.reason, trial.id) not in recorded

    def _merge(self, lineage: Sequence[BestRecord], actor: str) -> None:
        session = self._session
        found = [(row, self._find(row.trial_id), self._find(row.baseline_trial_id)) for row in lineage]
        rows = [(row, one, base) for row, one, base in found if one and base and not (one.withdrawn or base.withdrawn)]
        if not rows:
            return
        _, latest, baseline = rows[-1]
        here = [best for best in bests.lineage(session, latest.task) if not best.withdrawn]
        theirs = [(row.created_at, row.reason, trial.id) for row, trial, _ in rows]
        if [(best.created_at, best.reason, best.trial_id) for best in here] == theirs[: len(here)]:
            for row, trial, base in rows[len(here) :]:
                fields = row.model_dump(exclude={"type", "trial_id", "baseline_trial_id"})
                bests.append(session, trial, base.id, **fields)
                self._added.bests += 1
        elif all(best.trial_id != latest.id for best in here) and _displaces(latest, here[-1]):
            bests.append(session, latest, baseline.id, "import", actor=actor)
            self._added.bests += 1

    def _add_trials(self, job: Job, trials: Sequence[TrialRecord]) -> None:
        closed = {"kind": "search", "stage": "measure", "state": "done", "finished_at": job.finished_at}
        rounds = [Round(task_id=task.id, device_class=task.device_class, **closed) for task in job.tasks]
        self._session.add_all(rounds)
        self._session.flush()
        names = dict.fromkeys(trial.device for trial in trials)
        boards = {name: self._board_id(self._export.devices[name]) for name in names if name}
        for digest in {trial.bundle_digest for trial in trials}:
            self._put_binary(digest)
        for digest in sorted({one.bundle_digest for one in trials if one.bundle_digest and not one.withdrawn}):
            withdrawal.note_build(self._session, digest, withdrawal.IMPORTED)
        for start in range(0, len(trials), _AT_ONCE):
            rows = [
                trial.model_dump(exclude={"type", "id", "task", "device"})
                | {"task_id": rounds[trial.task].task_id, "round_id": rounds[trial.task].id}
                | {"device_id": boards.get(trial.device or "")}
                for trial in trials[start : start + _AT_ONCE]
            ]
            self._session.connection().execute(insert(Trial), rows)

    def _board_id(self, record: DeviceRecord) -> int:
        """A board of the same name is taken to be the same one only if its times mean the same."""
        target = record.target
        facts: dict[str, Any] = record.model_dump(mode="json", exclude={"type", "name"})
        facts |= {"backend": target.backend, "device_class": target.device_class, "state": "offline"}
        for name in (record.name, f"{record.name[:100]} ({target.device_class[:80]}, {record.timing})"):
            self._added.devices += insert_if_absent(self._session, Device, name=name, **facts)
            board = self._session.scalars(select(Device).where(Device.name == name)).one()
            if (board.device_class, board.timing) == (target.device_class, record.timing):
                break
        return board.id

    def _put_binary(self, digest: str | None) -> None:
        if digest and not blobs.hold(self._session, digest):
            blobs.put(self._session, self._export.binaries[digest])
            self._added.binaries += 1

    def _find(self, trial_id: int | None) -> Trial | None:
        """The stored trial that one in the file stands for, with its binary. None if it was pruned earlier."""
        record = None if trial_id is None else self._export.built[trial_id]
        job = record and jobs.get(self._session, record.job_id)
        if not record or not job or record.task >= len(job.tasks):
            return None
        if (trial := self._stored(job, record)) is None and job.id in self._new_jobs:
            # A prune came between the job and the rows that make this trial one to keep.
            self._add_trials(job, [record])
            trial = self._stored(job, record)
        return trial

    def _stored(self, job: Job, record: TrialRecord) -> Trial | None:
        for trial in history.trials_like(self._session, job.tasks[record.task], record.role, record.number):
            if all(getattr(trial, name) == getattr(record, name) for name in ("schedule", "status", "finished_at")):
                if trial.bundle_digest in (None, record.bundle_digest):
                    self._put_binary(record.bundle_digest)
                    trial.bundle_digest = record.bundle_digest
                return trial
        return None


def _displaces(trial: Trial, served: Best) -> bool:
    """Times compare only within one generator and one kind of timing. A measured time outranks any other."""
    if served.pinned:
        return False
    timings = [one.device and one.device.timing for one in (trial, served.trial)]
    if timings[0] != timings[1]:
        return timings[0] == "measured"
    if trial.task.generator_version != served.generator_version:
        return trial.task.generator_version > served.generator_version
    theirs, ours = trial_of(trial).outcome, trial_of(served.trial).outcome
    is_faster = isinstance(theirs, Measurement) and isinstance(ours, Measurement) and theirs.beats(ours)
    return is_faster and trial.schedule != served.trial.schedule
