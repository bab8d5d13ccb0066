"""Faults in the middle of real jobs: `python -m benchmarks.fleet.chaos --faults 100`.

Two API processes, two search processes and two workers that compile and time real kernels run on PostgreSQL and
Redis. Two jobs are kept going. After each fault the fleet must finish more trials, and at the end `audit` must hold.
"""

from __future__ import annotations

import argparse
import itertools
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

import ragtune
from benchmarks.fleet.cluster import Cluster, Process, cluster
from benchmarks.fleet.relay import Relay
from benchmarks.fleet.servers import wait_for
from wire import broker

LEASE_SECONDS = 4
TRIALS = 17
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
            self._client = fleet.cleanup.enter_context(
                ragtune.Client(first.url, first.create_token("chaos", "admin").token)
            )
        self._boards: list[Board] = []
        for name, api, (to_api, to_redis) in zip(("one", "two"), self._apis, relays, strict=True):
            to_api.to_port, to_redis.to_port = api.port, fleet.redis.port
            worker = fleet.worker(
                f"http://127.0.0.1:{to_api.port}", self._client.create_token(name, "device").token, name
            )
            self._boards.append(Board(name, worker, (to_api, to_redis)))
        self.jobs: list[ragtune.Job] = []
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

    def audit(self) -> int:
        """Every job finishes, no accepted result is lost, and no trial counts twice. Returns the results checked."""
        for job in self.jobs:
            trials = job.wait(600).trials()
            _require(job.state == "succeeded" and job.trials_done == TRIALS, f"job {job.id} ended as {job}")
            _require([trial.number for trial in trials] == list(range(1, TRIALS + 1)), f"{job.id} miscounts trials")
            _require(len({str(trial.schedule) for trial in trials}) == TRIALS, f"{job.id} tried a schedule twice")
            _require(all(trial.status == "ok" for trial in trials), f"a fault failed a trial of {job.id}: {trials}")
            told = [event.data.id for event in job.events() if event.event == "trial"]
            _require(told == [trial.id for trial in trials], f"the events of {job.id} differ from its trials")
            self._check_bundle(job)
        stored = dict(self._sql("SELECT id, seconds FROM trials"))
        records = [record for board in self._boards for record in board.process.records()]
        accepted = [(record["trial"], record["seconds"]) for record in records if "trial" in record]
        _require(len(accepted) >= len(self.jobs), "the workers logged no accepted results")
        for trial_id, seconds in [*accepted, *self._seen.items()]:
            _require(stored.get(trial_id) == seconds, f"trial {trial_id} was {seconds}, and is {stored.get(trial_id)}")
        return len(accepted)

    def _check_bundle(self, job: ragtune.Job) -> None:
        kernel = ragtune.load(job.download(self._fleet.folder / "result.ragtune"))
        rng, operator = np.random.default_rng(0), job.operator
        x, weight = (
            rng.standard_normal((rows, operator.in_features), np.float32) for rows in (9, operator.out_features)
        )
        np.testing.assert_allclose(kernel(x=x, weight=weight, offsets=[0, 2, 9]), x @ weight.T, atol=1e-4)

    def _submit(self) -> None:
        number = len(self.jobs)
        operator = {"kind": "linear", "in_features": 24 + number, "out_features": 72}
        workload = {"operator": operator, "shapes": {"batch_size": 4, "lengths": [0, 3, 17, 30]}}
        strategy = ("model", "random")[number % 2]
        self.jobs.append(self._client.submit(workload, TRIALS, strategy=strategy, idempotency_key=str(number)))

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
)


def _on(board: Board) -> str:
    return f"JOIN devices ON devices.id = device_id WHERE devices.name = '{board.name}'"


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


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
