"""Jobs and workloads by what people call them: the whole id, or its start as pages show it."""

from __future__ import annotations

from sqlalchemy import SQLColumnExpression
from sqlalchemy.orm import Session

from db import finding, jobs
from db.models import Job, Workload
from service.errors import Conflict, NotFound


def find_job(session: Session, job_id: str) -> Job:
    if job := jobs.get(session, job_id) or jobs.get(session, _completed(session, Job.id, job_id)):
        return job
    raise NotFound(f"there is no job {job_id!r}")


def find_workload(session: Session, workload_hash: str) -> Workload:
    key = workload_hash.lower()
    if workload := session.get(Workload, key) or session.get(Workload, _completed(session, Workload.hash, key)):
        return workload
    raise NotFound(f"there is no workload {workload_hash!r}: a hash is known once its workload has been submitted")


def _completed(session: Session, key: SQLColumnExpression[str], start: str) -> str:
    found = finding.keys_starting(session, key, start)
    if len(found) > 1:
        raise Conflict(f"both {found[0]} and {found[1]} start with {start}: give more of it")
    return found[0] if found else start
