"""Reading an export, and checking that it is whole and agrees with itself."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from ragtune import Workload
from ragtune.errors import InputError
from ragtune.runtime.bundle import read_bundle
from ragtune.validation import explain
from service.history import records
from service.history.records import (
    BestRecord,
    BinaryRecord,
    DeviceRecord,
    EndRecord,
    JobRecord,
    Record,
    TrialRecord,
    WorkloadRecord,
)
from service.policies import job_policy
from service.policies.base import JobPolicy
from tuner.backends import get_backend
from wire.assembly import check_assembly, is_assembly

_RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="type")])
_ANY_MODEL = {"kind": "model"}
"""An assembly does not record which upload it is from."""
_GAP = re.compile(r"(?:[\s,\[\]]+|(?:#|//).*)*+")
"""So that records which a tool has indented, or put in a list, read as well."""


@dataclass(frozen=True)
class WholeJob:
    record: JobRecord
    workload: Workload
    by_task: list[Workload]
    """Each task's: the job's own, or a kernel's of its model."""
    trials: list[TrialRecord] = field(default_factory=list)


class Export:
    """One export in a file, as far as it has been read."""

    def __init__(self) -> None:
        self.workloads: dict[str, Workload] = {}
        self.devices: dict[str, DeviceRecord] = {}
        self.binaries: dict[str, bytes] = {}
        self.built: dict[int, TrialRecord] = {}
        """The trials that have a binary. Only those can be a best or a job's result."""
        self.bests: list[BestRecord] = []
        self.open_job: WholeJob | None = None
        self._jobs: dict[str, JobRecord] = {}
        self._operators: dict[str, dict[str, Any]] = {}
        self._trial_ids: set[int] = set()
        self._count = 0

    def close_job(self) -> WholeJob | None:
        job, self.open_job = self.open_job, None
        if job is None:
            return None
        for at, task in enumerate(job.record.tasks):
            get_backend(task.target.backend)  # It refuses one that this release lacks.
            if task.control_digest:
                self._check_binary(task.control_digest, job.by_task[at])
            for trial_id, is_baseline in ((task.best_trial_id, False), (task.baseline_trial_id, True)):
                if trial_id is not None and self.place_of(trial_id, is_baseline) != _place(job.record, at):
                    raise InputError(f"job {job.record.id} names trial {trial_id}, of another workload or device")
        return job

    def lineages(self) -> list[list[BestRecord]]:
        """The bests of each workload, device class and thread count, oldest first."""
        by_place: dict[tuple[str, str, int], list[BestRecord]] = {}
        for best in self.bests:
            by_place.setdefault(self.place_of(best.trial_id, is_baseline=False), []).append(best)
        return list(by_place.values())

    def add(self, record: Record) -> None:
        match record:
            case WorkloadRecord():
                workload = Workload.parse({"operator": record.operator, "shapes": record.shapes})
                if workload.hash != record.hash:
                    raise InputError("the workload does not match its hash")
                self.workloads[record.hash] = workload
            case DeviceRecord():
                self.devices[record.name] = record
            case BinaryRecord():
                self._add_binary(record)
            case JobRecord():
                if record.id in self._jobs:
                    raise InputError(f"job {record.id} is given twice")
                self._jobs[record.id] = record
                self.open_job = self._whole(record)
            case TrialRecord():
                self._add_trial(record)
            case BestRecord():
                place = self.place_of(record.trial_id, is_baseline=False)
                if place != self.place_of(record.baseline_trial_id, is_baseline=True):
                    raise InputError("the best and its baseline are of different workloads or devices")
                self.bests.append(record)
            case EndRecord() if record.records != self._count:
                raise InputError(f"the export had {record.records:,} records, and {self._count:,} are here")
        self._count += 1

    def _whole(self, job: JobRecord) -> WholeJob:
        workload = _named(self.workloads, job.workload_hash, "workload")
        by_task = [_named(self.workloads, _place(job, at)[0], "workload") for at in range(len(job.tasks))]
        own = [task.target.device_class for task in job.tasks if not task.part]
        numbers = [task.part.kernel for task in job.tasks if task.part]
        if numbers != _policy(workload).kernel_numbers(len(numbers) // max(len(own), 1)) * len(own):
            raise InputError(f"the tasks of job {job.id} do not match its workload's kernels")
        if any(task.part and not _policy(one).can_be_a_kernel for task, one in zip(job.tasks, by_task, strict=True)):
            raise InputError(f"job {job.id} has a model for a kernel")
        return WholeJob(job, workload, by_task)

    def _add_binary(self, record: BinaryRecord) -> None:
        try:
            content = base64.b64decode(record.base64)
        except ValueError:
            content = b""
        if hashlib.sha256(content).hexdigest() != record.digest:
            raise InputError("the binary does not match its digest")
        if is_assembly(content):
            check_assembly(content)
            self._operators[record.digest] = _ANY_MODEL
        else:
            self._operators[record.digest] = read_bundle(content).manifest.operator.canonical()
        self.binaries[record.digest] = content

    def _add_trial(self, trial: TrialRecord) -> None:
        job = self.open_job
        if job is None or job.record.id != trial.job_id or trial.task >= len(job.record.tasks):
            raise InputError("the trial does not follow its job, or names a task that the job lacks")
        if trial.id in self._trial_ids:
            raise InputError(f"trial {trial.id} is given twice")
        is_timed = trial.status == "ok" and trial.role not in ("baseline", "plan")
        if (trial.seconds is not None) != is_timed or (trial.relative is not None) != is_timed:
            raise InputError("a trial has seconds and relative if it is ok and no baseline, and otherwise neither")
        if trial.device:
            _named(self.devices, trial.device, "device")
        if trial.bundle_digest:
            self._check_binary(trial.bundle_digest, job.by_task[trial.task])
            self.built[trial.id] = trial
        self._trial_ids.add(trial.id)
        job.trials.append(trial)

    def _check_binary(self, digest: str, workload: Workload) -> None:
        wanted = _policy(workload).built_for(workload.operator.canonical())
        if _named(self._operators, digest, "binary") != wanted:
            raise InputError(f"the binary {digest} is built for another operator")

    def place_of(self, trial_id: int, is_baseline: bool) -> tuple[str, str, int]:
        trial = _named(self.built, trial_id, "built trial")
        if trial.status != "ok" or trial.role == "plan" or (trial.role == "baseline") != is_baseline:
            raise InputError(f"trial {trial_id} cannot be a {'baseline' if is_baseline else 'result'}")
        return _place(self._jobs[trial.job_id], trial.task)


def read(text: str, name: str) -> Iterator[tuple[Export, WholeJob | None]]:
    """Each job once its trials are read, and None at the end of each export. Exports may follow one another."""
    export, at, decoder = None, _skip(text, 0), json.JSONDecoder(parse_float=_number)
    if at == len(text):
        raise InputError(f"{name} is empty")
    while at < len(text):
        try:
            value, end = decoder.raw_decode(text, at)
            if export is None:
                export = _begin(value)
            else:
                record = _RECORD.validate_python(value)
                if not isinstance(record, TrialRecord) and (job := export.close_job()):
                    yield export, job
                export.add(record)
                if isinstance(record, EndRecord):
                    yield export, None
                    export = None
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, at) + 1
            raise InputError(f"{name}, line {line}: {_cause(error)}") from None
        at = _skip(text, end)
    if export:
        raise InputError(f"{name} is cut off, since it lacks the end record: export or copy it again")


def _begin(header: Any) -> Export:
    if not isinstance(header, dict) or header.get("format") != records.FORMAT:
        raise InputError("this is not the header that an export in JSON lines starts with")
    found = header.get("version")
    if found not in range(1, records.VERSION + 1):
        raise InputError(
            f"the format's version is {found!r}, and this release reads up to {records.VERSION}: upgrade ragtune"
        )
    return Export()


def _number(text: str) -> float:
    """Some tools write 8 as 8.0."""
    return int(text[:-2]) if text.endswith(".0") else float(text)


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return explain(error.errors())
    if isinstance(error, json.JSONDecodeError):
        return f"this is damaged, cut off or not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "this is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _policy(workload: Workload) -> JobPolicy:
    return job_policy(workload.operator.canonical())


def _named(known: dict[Any, Any], key: object, what: str) -> Any:
    if key not in known:
        raise InputError(f"no earlier line holds the {what} {key}")
    return known[key]


def _place(job: JobRecord, task: int) -> tuple[str, str, int]:
    found = job.tasks[task]
    return (found.part or job).workload_hash, found.target.device_class, found.threads
