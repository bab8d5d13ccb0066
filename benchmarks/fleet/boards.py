"""How busy many boards stay: `python -m benchmarks.fleet.boards`.

Each board is a process with a token, a Redis login and a Celery consumer of its own, and replays recorded times.
Busy is the share of a window that boards spend building and timing, by their own notes.
"""

from __future__ import annotations

import argparse
import multiprocessing
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

import ragtune
from benchmarks.fleet import replay
from benchmarks.fleet.cluster import cluster
from benchmarks.fleet.servers import wait_for
from tuner.backends import get_backend
from wire import broker


@dataclass(frozen=True)
class Busy:
    share: float
    least_share: float
    trials_a_second: float
    lapses: int
    cores: dict[str, float]
    """CPU seconds a second, by kind of process."""


def measure(boards: int, jobs: int, strategy: str, trial_seconds: float, warm_up: float, seconds: float) -> Busy:
    with cluster() as fleet:
        api, searches = fleet.api(), [fleet.search() for _ in range(2)]
        api.wait()
        with ragtune.Client(api.url) as first:
            client = fleet.cleanup.enter_context(ragtune.Client(api.url, first.create_token("bench", "admin").token))
        _load_what_boards_need(fleet.redis.url)
        logs, processes = [fleet.folder / f"board-{number}" for number in range(boards)], []
        for log in logs:
            token = client.create_token(log.name, "device").token
            arguments = (api.url, token, log.name, trial_seconds, log)
            processes.append(multiprocessing.get_context("fork").Process(target=replay.run_board, args=arguments))
            processes[-1].start()
            fleet.cleanup.callback(processes[-1].join)
            fleet.cleanup.callback(processes[-1].kill)
        wait_for(lambda: len(client.devices()) == boards, "the boards")
        for number in range(jobs):
            operator = {"kind": "linear", "in_features": 512 + 16 * number, "out_features": 2048}
            client.submit({"operator": operator, "shapes": {"lengths": [12, 40, 7, 31]}}, 100_000, strategy=strategy)
        time.sleep(warm_up)

        parts = {
            "API": [api.process.running.pid],
            "search": [search.running.pid for search in searches],
            "PostgreSQL": [fleet.postgres.process.pid],
            "Redis": [fleet.redis.process.pid],
            "boards": [process.pid for process in processes],
        }

        def sample() -> tuple[float, int, dict[str, float]]:
            return time.time(), sum(job.trials_done for job in client.jobs()), _cpu_seconds(parts)

        start, trials_before, cpu_before = sample()
        time.sleep(seconds)
        end, trials, cpu = sample()
        shares = [replay.busy_seconds(log, start, end) / (end - start) for log in logs]
        return Busy(
            share=sum(shares) / boards,
            least_share=min(shares),
            trials_a_second=(trials - trials_before) / (end - start),
            lapses=int(fleet.postgres.execute("SELECT coalesce(sum(lapses), 0) FROM rounds")[0][0]),
            cores={name: (cpu[name] - cpu_before[name]) / (end - start) for name in parts},
        )


def _load_what_boards_need(broker_url: str) -> None:
    """Once, before the boards are forked, and not in each of them."""
    import celery.worker.consumer  # noqa: F401

    get_backend("cpu")
    broker.make_app(broker_url, "none").connection_for_read().get_transport_cls()


def _cpu_seconds(parts: Mapping[str, Sequence[int]]) -> dict[str, float]:
    seconds = dict.fromkeys(parts, 0.0)
    for name, pids in parts.items():
        for parent in map(psutil.Process, pids):
            for process in (parent, *(parent.children() if name == "PostgreSQL" else ())):
                with suppress(psutil.NoSuchProcess):
                    seconds[name] += sum(process.cpu_times()[:4])
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boards", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--strategy", choices=("model", "random"), default="model")
    parser.add_argument("--trial-seconds", type=float, default=1.0)
    parser.add_argument("--warm-up", type=float, default=20.0)
    parser.add_argument("--seconds", type=float, default=45.0)
    options = parser.parse_args()
    busy = measure(**vars(options))
    print(
        f"{options.boards} simulated boards, {options.jobs} jobs, {options.strategy}, {options.trial_seconds} s a trial"
    )
    print(f"busy {busy.share:.1%} (the least busy {busy.least_share:.1%}), {busy.trials_a_second:.1f} trials a second")
    print(f"{busy.lapses} leases lapsed; cores:", ", ".join(f"{name} {used:.2f}" for name, used in busy.cores.items()))


if __name__ == "__main__":
    main()
