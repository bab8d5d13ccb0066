"""Faults in the middle of real jobs: `python -m benchmarks.fleet.chaos --faults 100`.

Two API processes, two search processes and two workers that compile and time real kernels run on PostgreSQL and
Redis. Two jobs are kept going, of four operators and a model in turn. After each fault the fleet must finish more
trials, and at the end `audit` must hold.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ragtune
from benchmarks.fleet import chaos_clients, chaos_jobs
from benchmarks.fleet.chaos_jobs import require
from benchmarks.fleet.cluster import Cluster, Process, cluster
from benchmarks.fleet.relay import Relay
from benchmarks.fleet.servers import wait_for
from ragtune.records import Record
from wire import broker

LEASE_SECONDS = 4
_JOBS_AT_ONCE = 2


@dataclass(frozen=True)
class Board:
    name: str
    process: Process
    relays: tuple[Relay, Relay]
    """To its API process, and to Redis."""


class Chaos:
    def __init__(self, fleet: Cluster, seed: int) -> None:
        self._fleet, self._random, self._sql = fleet, random.Random(seed), fleet.postgres.execute
        relays = [(fleet.cleanup.enter_context(Relay()), fleet.cleanup.enter_context(Relay())) for _ in range(2)]
        self._apis = [
            fleet.api(RAGTUNE_BOARD_BROKER_URL=f"redis://127.0.0.1:{to_redis.port}") for _, to_redis in relays
        ]
        self._searches = [fleet.search() for _ in range(2)]
        for api in self._apis:
            api.wait()
        with ragtune.Client(self._apis[0].url) as first:
            token = first.create_token("chaos", "admin").token
        self._clients = [fleet.cleanup.enter_context(ragtune.Client(api.url, token)) for api in self._apis]
        self._client = self._clients[0]
        self._boards: list[Board] = []
        for name, api, (to_api, to_redis) in zip(("one", "two"), self._apis, relays, strict=True):
            to_api.to_port, to_redis.to_port = api.port, fleet.redis.port
            worker = fleet.worker(
                f"http://127.0.0.1:{to_api.port}", self._client.create_token(name, "device").token, name
            )
            self._boards.append(Board(name, worker, (to_api, to_redis)))
        self._model = chaos_jobs.upload_model(self._client)
        self.jobs: list[ragtune.Job] = []
        self._pins: dict[str, tuple[ragtune.Job, Record]] = {}
        """By a job's id, the job and its trial that is pinned."""
        self._caught = 0
        """The round that the last board to be stopped held."""
        self._seen: dict[int, float | None] = {}
        """Each trial that the API has ever listed, and its time."""

    def inflict(self, fault: str) -> None:
        if not self._seen:
            self._see_progress()
        getattr(self, fault)()
        self._see_progress()

    def kill_worker(self) -> None:
        board = self._catch_at_work(self._freeze, self._thaw)
        board.process.kill()
        board.process.start()
        self._wait_for_lapse()

    def freeze_worker(self) -> None:
        board = self._catch_at_work(self._freeze, self._thaw)
        self._wait_for_lapse()
        self._thaw(board)
        self._wait_until_it_works(board)

    def cut_network(self) -> None:
        def mend(board: Board) -> None:
            for relay in board.relays:
                relay.mend()

        board = self._catch_at_work(lambda board: [relay.cut() for relay in board.relays], mend)
        self._wait_for_lapse()
        mend(board)
        self._wait_until_it_works(board)

    def kill_search(self) -> None:
        """While a step is due, and both processes, so that the step or its message dies with them."""
        self._submit()
        for process in self._searches:
            process.kill()
        for process in self._searches:
            process.start()

    def kill_api(self) -> None:
        victims = self._random.sample(self._apis, self._random.choice((1, 2)))
        for api in victims:
            api.process.kill()
        for api in victims:
            api.process.start()
        for api in victims:
            api.wait()

    def restart_redis(self) -> None:
        """It comes back with no message and no login, and every board must find its way back to it."""
        self._fleet.redis.crash()
        time.sleep(self._random.uniform(0, 2))
        self._fleet.redis.start()
        with self._fleet.redis.client() as client:
            self._wait(lambda: sum(user != "default" for user in client.acl_users()) == len(self._boards), "the logins")

    def restart_postgres(self) -> None:
        self._fleet.postgres.crash()
        time.sleep(self._random.uniform(0, 2))
        self._fleet.postgres.start()

    def deliver_twice(self) -> None:
        """Each kind of message: a step's, a board's, and a report whose answer is lost, so that it is sent again."""
        with closing(broker.Sender(self._fleet.redis.url)) as sender:
            for task_id, device_class in 2 * self._sql("SELECT id, device_class FROM tasks ORDER BY id DESC LIMIT 4"):
                sender.send(broker.SEARCH_QUEUE, broker.STEP_TASK, [task_id])
                sender.send(broker.board_queue(device_class), broker.WORK_TASK)
        relay = self._random.choice(self._boards).relays[0]
        relay.lose_answer_to = b'"measurement":{'
        self._wait(lambda: relay.lose_answer_to is None, "a report to repeat")

    def stop_reading(self) -> None:
        ended, at = self._find_job(lambda job: job.ended, "a job to end"), self._random.randrange(len(self._apis))
        with chaos_clients.not_reading(self._clients[at], self._apis[at].port, self.jobs[-1], ended):
            self._see_progress()
            require(self._clients[at].history(job=ended), "an export is empty")
            held = "SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction' AND xact_start < '{}'"
            ((moment,),) = self._sql("SELECT now()")
            wait_for(lambda: not self._sql(held.format(moment)), "transactions to end while clients stall", 30)

    def pin_against_promote(self) -> None:
        """In a job that is about to end, if there is one."""
        job = self._find_job(lambda job: job.id not in self._pins and job.trials_done == job.budget.trials, "a search")
        self._pins[job.id] = job, chaos_clients.pin_against_promote(self._clients, job)

    def prune_against_import(self) -> None:
        if not self._pins:
            self.pin_against_promote()
        job = self._find_job(lambda job: job.id in self._pins and job.ended, "a pinned job to end")
        chaos_clients.prune_against_import(self._clients, *self._pins[job.id], self._fleet.folder)

    def submit_twice(self) -> None:
        requests = [functools.partial(chaos_jobs.submit, one, len(self.jobs), self._model) for one in 2 * self._clients]
        jobs = chaos_clients.at_once(requests)
        require(len({job.id for job in jobs}) == 1, f"one idempotency key gave {jobs}")
        self.jobs.append(jobs[0])

    def audit(self) -> int:
        """Every job finishes, every pin holds, and no accepted result is lost. Returns the results checked."""
        while len(self.jobs) < chaos_jobs.KINDS:
            self._submit()
        for job in self.jobs:
            chaos_jobs.audit(job, self._fleet.folder)
        for job, trial in self._pins.values():
            chaos_clients.check_pin(self._client, job, job.workload_hash, trial, self._fleet.folder)
        stored = dict(self._sql("SELECT id, seconds FROM trials"))
        records = [record for board in self._boards for record in board.process.records()]
        accepted = [(record["trial"], record["seconds"]) for record in records if "trial" in record]
        require(len(accepted) >= len(self.jobs), "the workers logged no accepted results")
        for trial_id, seconds in [*accepted, *self._seen.items()]:
            require(stored.get(trial_id) == seconds, f"trial {trial_id} was {seconds}, and is {stored.get(trial_id)}")
        return len(accepted)

    def _submit(self) -> None:
        self.jobs.append(chaos_jobs.submit(self._client, len(self.jobs), self._model))

    def _find_job(self, fits: Callable[[ragtune.Job], object], what: str) -> ragtune.Job:
        """The newest job of an operator that fits."""

        def found() -> list[ragtune.Job]:
            return [job for job in self.jobs if not chaos_jobs.is_model(job) and fits(job)]

        self._wait(found, what)
        return found()[-1]

    def _wait(self, condition: Callable[[], object], what: str) -> None:
        """Meanwhile keep jobs going, and note what the API says of their trials."""

        def holds() -> object:
            for process in self._fleet.processes:
                process.check()
            with suppress(ragtune.ServiceError):
                for job in self.jobs:
                    if not job.ended and job.trials_done != job.refresh().trials_done:
                        self._seen = {trial.id: trial.seconds for trial in job.trials()} | self._seen
                if sum(not job.ended for job in self.jobs) < _JOBS_AT_ONCE:
                    self._submit()
            time.sleep(0.2)
            return condition()

        wait_for(holds, what)

    def _see_progress(self) -> None:
        before = len(self._seen)
        self._wait(lambda: len(self._seen) > before, "a trial to finish")

    def _catch_at_work(self, stop: Callable[[Board], Any], go: Callable[[Board], None]) -> Board:
        """Stop a board while it holds a round. One that has lapsed before is spared, or it might be set aside."""
        board = self._random.choice(self._boards)
        held = f"SELECT rounds.id FROM rounds {_on(board)} AND rounds.state = 'leased' AND lapses = 0"
        while True:
            self._wait(lambda: self._sql(held), f"{board.name} to hold a round")
            stop(board)
            time.sleep(0.3)  # Any call that it had sent arrives.
            if rows := self._sql(held):
                self._caught = rows[0][0]
                return board
            go(board)

    def _wait_for_lapse(self) -> None:
        gone = f"SELECT 1 FROM rounds WHERE id = {self._caught} AND (lapses > 0 OR state = 'done')"
        self._wait(lambda: self._sql(gone), "the lease to lapse")

    def _wait_until_it_works(self, board: Board) -> None:
        count = f"SELECT count(*) FROM trials {_on(board)}"
        before = self._sql(count)
        self._wait(lambda: self._sql(count) != before, f"{board.name} to work again")

    def _freeze(self, board: Board) -> None:
        board.process.running.send_signal(signal.SIGSTOP)

    def _thaw(self, board: Board) -> None:
        board.process.running.send_signal(signal.SIGCONT)


FAULTS = (
    "kill_worker",
    "kill_search",
    "kill_api",
    "restart_redis",
    "restart_postgres",
    "freeze_worker",
    "deliver_twice",
    "cut_network",
    "stop_reading",
    "pin_against_promote",
    "prune_against_import",
    "submit_twice",
)


def _on(board: Board) -> str:
    return f"JOIN devices ON devices.id = device_id WHERE devices.name = '{board.name}'"


@contextmanager
def _showing_logs_on_failure(fleet: Cluster) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for process in fleet.processes:
            lines = [line[:400] for line in process.log.read_text().splitlines() if "was accepted" not in line]
            print(f"--- {process.log.name}", *lines[-15:], sep="\n")
        raise


def run(faults: Iterable[str], seed: int = 0) -> str:
    """Raises AssertionError or TimeoutError if the fleet does not keep its promises."""
    # Two boards that share a loaded machine drift, which is not what is under test.
    settings = {"RAGTUNE_LEASE_SECONDS": str(LEASE_SECONDS), "RAGTUNE_MAX_DRIFT": "1000"}
    counts = Counter[str]()
    with cluster(**settings) as fleet, _showing_logs_on_failure(fleet):
        chaos = Chaos(fleet, seed)
        for number, fault in enumerate(faults, 1):
            started = time.monotonic()
            chaos.inflict(fault)
            counts[fault] += 1
            print(f"{number:3} {fault:17} {time.monotonic() - started:5.1f} s", flush=True)
        results = chaos.audit()
    kinds = ", ".join(f"{count} {fault}" for fault, count in sorted(counts.items()))
    return f"{counts.total()} faults ({kinds}): {len(chaos.jobs)} jobs finished, {results} accepted results are stored"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 30))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no fault after this long")
    options = parser.parse_args()
    print(f"seed {options.seed}")
    deadline = time.monotonic() + options.seconds
    chosen = random.Random(options.seed).choices(FAULTS, k=options.faults)
    print(run(itertools.takewhile(lambda _: time.monotonic() < deadline, chosen), options.seed))


if __name__ == "__main__":
    main()
