"""Time `ragtune host` on MiniLM's bundles, or watch its memory."""

from __future__ import annotations

import base64
import functools
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import numpy as np
import psutil

import ragtune
from benchmarks.host.load import Clients, request_for
from benchmarks.models.text_cases import read_texts
from measure.timing import Effort, time_in_turns

_PEERS = {"threads": "peer, a thread a request", "in_turn": "peer, one at a time", "batched": "peer, batching too"}
_LONGEST_SENTENCE = 200
"""In characters. The longer texts are passages."""
_LEAST_COSINE = 0.98
"""Any precision passes, and another text's vector does not."""


@contextmanager
def started(*arguments: object) -> Iterator[tuple[psutil.Process, str]]:
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "serving at" in line)
            yield psutil.Process(process.pid), line.split()[-1]
        finally:
            process.terminate()


def least_cosine(clients: Clients, requests: Sequence[bytes], expected: np.ndarray) -> float:
    found = np.zeros_like(expected)

    def take(at: int, body: bytes) -> None:
        found[at] = np.frombuffer(base64.b64decode(json.loads(body)["data"][0]["embedding"]), np.float32)

    clients.send(requests, take)
    cosine = float((found * expected).sum(1).min())
    if not cosine > _LEAST_COSINE:
        raise click.ClickException(f"a server's vector has a cosine of {cosine} to embed's")
    return cosine


def throughput(model: ragtune.Model, urls: dict[str, str], texts: list[str], count: int, passes: int) -> None:
    requests, expected = list(map(request_for, texts)), model.embed(texts)
    calls, cosines = {"embed": functools.partial(model.embed, texts)}, {"embed": 1.0}
    with ExitStack() as cleanup:
        for name, url in urls.items():
            clients = cleanup.enter_context(Clients(url, count))
            cosines[name] = least_cosine(clients, requests, expected)
            calls[name] = functools.partial(clients.send, requests)
        timings = dict(zip(calls, time_in_turns([[call] for call in calls.values()], Effort(0, passes)), strict=True))
    click.echo("| Side | Texts a second | Host over it | Least cosine |\n|---|--:|--:|--:|")
    for name, timing in timings.items():
        ratio = timing.seconds / timings["host"].seconds
        click.echo(f"| {name} | {len(texts) / timing.seconds:.0f} | {ratio:.2f}× | {cosines[name]:.5f} |")


def lone_request(model: ragtune.Model, url: str, texts: list[str]) -> None:
    """Each call follows a pause, as a lone one does, so threads have gone to sleep."""
    seconds = np.zeros((len(texts), 2))
    with Clients(url, 1) as client:
        for at, text in enumerate(texts):
            calls = functools.partial(model.embed, text), functools.partial(client.send, [request_for(text)])
            for side in (at % 2, 1 - at % 2):
                time.sleep(0.005)
                start = time.perf_counter()
                calls[side]()
                seconds[at, side] = time.perf_counter() - start
    own, (median, high) = np.median(seconds[:, 0]) * 1e3, np.percentile(np.diff(seconds) * 1e3, [50, 90])
    click.echo(f"A lone request adds {median:.2f} ms (90th percentile {high:.2f}) to embed's {own:.2f} ms.")


def memory(process: psutil.Process, url: str, texts: list[str], count: int, requests: int) -> None:
    """Clients connect again for each hundredth, and no text comes twice."""
    endless = (request_for(f"{text} {number}") for number, text in enumerate(itertools.cycle(texts)))
    for step in range(1, 101):
        with Clients(url, count) as clients:
            clients.send(itertools.islice(endless, requests // 100))
        if step == 1 or step % 10 == 0:
            click.echo(
                f"{step * (requests // 100):>10,} requests: {process.memory_info().rss / 2**20:.1f} MiB resident"
            )


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("bundles", nargs=-1, required=True)
@click.option("--threads", default=2, show_default=True)
@click.option("--clients", default=32, show_default=True)
@click.option("--sentences", default=512, show_default=True, help="Of FOLDER, which has BEIR's files.")
@click.option("--passes", default=7, show_default=True)
@click.option("--no-peers", is_flag=True)
@click.option("--memory", "requests", type=click.IntRange(min=100), help="Only send this many requests, and watch it.")
def main(
    folder: Path,
    bundles: Sequence[str],
    threads: int,
    clients: int,
    sentences: int,
    passes: int,
    no_peers: bool,
    requests: int | None,
) -> None:
    short = [text for (text,) in read_texts(folder, as_pairs=False).untimed if len(text) <= _LONGEST_SENTENCE]
    texts = list(itertools.islice(itertools.cycle(short), sentences))
    with ExitStack() as cleanup:
        peers = {
            name: cleanup.enter_context(started("benchmarks.host.peer", way, threads))[1]
            for way, name in _PEERS.items()
            if not no_peers and not requests
        }
        for bundle in bundles:
            click.echo(f"\n{bundle}, {threads} threads, {clients} clients\n")
            with started("ragtune.host", bundle, "--port", 0, "--threads", threads) as (process, url):
                if requests:
                    memory(process, url, texts, clients, requests)
                    continue
                model = ragtune.load_model(bundle, threads)
                throughput(model, {"host": url, **peers}, texts, clients, passes)
                lone_request(model, url, texts)


if __name__ == "__main__":
    main()
