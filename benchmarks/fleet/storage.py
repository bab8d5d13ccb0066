"""How fast the API answers with a million stored trials: `python -m benchmarks.fleet.storage`.

The rows are made up, and loaded straight into PostgreSQL. Each request has a token and a key drawn at random, and is
timed by one client over a kept-alive connection.
"""

from __future__ import annotations

import argparse
import json
import math
import random
import time
from collections.abc import Callable

import httpx
import numpy as np
from sqlalchemy import insert, text
from sqlalchemy.orm import Session

import ragtune
from benchmarks.fleet.cluster import cluster
from benchmarks.fleet.replay import TARGET
from db import devices, workloads
from db.engine import Database
from db.models import Best, Job, Round, Task
from tuner.backends import get_backend

_BOARDS = 100
_OPERATORS = 20
_WAITING_JOBS = 100

_TRIALS = """
INSERT INTO trials (id, job_id, task_id, round_id, role, number, schedule, status, device_id, builder_id, seconds,
                    relative, noise, error, by_batch_size, phases, finished_at)
SELECT :first + n, job_id, id, id, 'search', n, CAST(:schedule AS json), 'ok', 1 + n % :boards, 1 + n % :boards,
       0.01 * (1 + random()), 1 + random(), 0.003, 1e-7, '{"32": 0.01}',
       '{"build": 0.5, "check": 0.1, "time": 0.2}', 1e9
FROM tasks, generate_series(1, :count) AS n WHERE id = :task
"""


def fill(session: Session, trials: int, jobs: int) -> tuple[list[str], list[str], list[str]]:
    """The first job holds a twentieth of the trials. Returns the jobs' ids, the tuned hashes and untuned ones."""
    backend, target = get_backend("cpu"), TARGET.model_dump(mode="json")
    facts = {"backend": "cpu", "target": target, "cpus": 1, "memory_bytes": 1, "timing": "simulated", "version": ""}
    for number in range(_BOARDS):
        devices.register(session, f"board-{number}", device_class=TARGET.device_class, **facts)
    rows: dict[type, list[dict[str, object]]] = {Job: [], Task: [], Round: [], Best: []}
    counts = [trials // 20, *[math.ceil((trials - trials // 20) / (jobs - 1))] * (jobs - 1)]
    firsts = np.cumsum([0, *counts]).tolist()
    made = [_workload(number) for number in range(jobs + _WAITING_JOBS)]
    for workload in made:
        workloads.put(session, workload)
    for number, workload in enumerate(made):
        job_id, is_done = f"{number:032x}", number < jobs
        request = {"devices": [] if is_done else ["absent"], "threads": 1, "strategy": "model", "seed": 0, "fix": {}}
        progress = {"state": "succeeded" if is_done else "queued", "trials_done": counts[number] if is_done else 0}
        rows[Job].append({"id": job_id, "request_digest": "", "workload_hash": workload.hash, **request, **progress})
        if is_done:
            place = {"workload_hash": workload.hash, "device_class": TARGET.device_class, "threads": 1}
            place["generator_version"] = backend.generator_version
            best = firsts[number] + 1
            ids = {"id": number + 1, "job_id": job_id, "best_trial_id": best, "baseline_trial_id": best}
            rows[Task].append({**place, **ids, **progress, "target": target})
            kind = {"device_class": TARGET.device_class, "kind": "search", "stage": "measure", "state": "done"}
            rows[Round].append({"id": number + 1, "task_id": number + 1, **kind})
            origin = {"operator_hash": workload.operator_hash, "reason": "final"}
            rows[Best].append({**place, **origin, "trial_id": best, "baseline_trial_id": best})
    for table in (Job, Task, Round):
        session.execute(insert(table), rows[table])
    shared = {"schedule": json.dumps(dict(backend.space(made[0].operator, TARGET, 1).default)), "boards": _BOARDS}
    session.execute(text("SET LOCAL session_replication_role = replica"))  # Skips the checks of foreign keys.
    each = [{"task": number + 1, "first": firsts[number], "count": counts[number], **shared} for number in range(jobs)]
    session.execute(text(_TRIALS), each)
    session.execute(insert(Best), rows[Best])
    hashes = [workload.hash for workload in made]
    return [f"{number:032x}" for number in range(jobs)], hashes[:jobs], hashes[jobs:]


def _workload(number: int) -> ragtune.Workload:
    operator = {"kind": "linear", "in_features": 64 + number % _OPERATORS, "out_features": 256}
    return ragtune.Workload(operator=operator, shapes={"lengths": [1 + number % 97, 100 + number // 97]})


def measure(trials: int, jobs: int, requests: int) -> tuple[int, dict[str, tuple[float, float]]]:
    """The trials stored, and for each kind of request its median and 95th percentile in seconds."""
    with cluster(RAGTUNE_RATE_LIMIT="100000") as fleet:
        api = fleet.api()
        api.wait()
        database = Database(fleet.postgres.url())
        with database.write() as session:
            ids, tuned, untuned = fill(session, trials, jobs)
        database.close()
        fleet.postgres.execute("VACUUM ANALYZE")
        fleet.postgres.execute("CHECKPOINT")
        with ragtune.Client(api.url) as first:
            headers = {"Authorization": f"Bearer {first.create_token('bench', 'reader').token}"}
        rng = random.Random(0)
        paths: dict[str, Callable[[], str]] = {
            "best, exact": lambda: f"/v1/workloads/{rng.choice(tuned)}/best",
            "best, by device": lambda: f"/v1/workloads/{rng.choice(tuned)}/best?device={TARGET.device_class}",
            "best, nearest": lambda: f"/v1/workloads/{rng.choice(untuned)}/best",
            "jobs, any page": lambda: f"/v1/jobs?cursor={rng.randrange(101, jobs + 102)}",
            "jobs, waiting": lambda: "/v1/jobs?state=queued",
            "trials": lambda: f"/v1/jobs/{rng.choice(ids)}/trials",
            "trials of the largest job": lambda: f"/v1/jobs/{ids[0]}/trials?cursor={rng.randrange(trials // 20)}",
            "1000 trials": lambda: f"/v1/jobs/{ids[0]}/trials?limit=1000&cursor={rng.randrange(trials // 20)}",
            "devices": lambda: "/v1/devices",
            "bests of a workload": lambda: f"/v1/workloads/{rng.choice(tuned)}/bests",
            "metrics": lambda: "/metrics",
        }
        with httpx.Client(base_url=api.url, headers=headers, trust_env=False) as http:
            times = {name: _time(http, path, requests * (4 if "best," in name else 1)) for name, path in paths.items()}
        return fleet.postgres.execute("SELECT count(*) FROM trials")[0][0], times


def _time(http: httpx.Client, path: Callable[[], str], count: int) -> tuple[float, float]:
    seconds = []
    for address in [path() for _ in range(count)]:
        started = time.perf_counter()
        http.get(address).raise_for_status()
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds)), float(np.quantile(seconds, 0.95))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000_000)
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--requests", type=int, default=100, help="of each kind; four times as many for best")
    stored, times = measure(**vars(parser.parse_args()))
    print(f"{stored:,} trials stored\n{'request':28}{'median':>10}{'p95':>10}")
    for name, (median, tail) in times.items():
        print(f"{name:28}{median * 1e3:7.1f} ms{tail * 1e3:7.1f} ms")


if __name__ == "__main__":
    main()
