"""How long a large job's page takes to open in Chromium, and what recording lengths adds to a kernel's call."""

from __future__ import annotations

import json
import random
import shutil
import statistics
import time
import timeit
from collections.abc import Iterator
from typing import Any

import click
import httpx
import numpy as np
from playwright.sync_api import sync_playwright

import ragtune
from benchmarks.server import Server, serve
from measure.timing import Effort, SelfTimed, time_in_turns

WORKLOAD = ragtune.Workload(
    operator={"kind": "attention", "heads": 2, "head_dim": 16}, shapes={"batch_size": 8, "lengths": [4, 9, 30]}
)
_ALL_DRAWN = """() => {
    const charts = [...document.querySelectorAll("canvas")].filter((canvas) => window.Chart.getChart(canvas));
    return charts.length === 2 && document.querySelector("tbody tr") && document.querySelector("button.bar");
}"""


@click.command(help=__doc__)
@click.option("--trials", type=click.IntRange(100, 100_000), default=50_000, show_default=True)
def main(trials: int) -> None:
    with serve() as server:
        tuned = server.tune(WORKLOAD, trials=16, strategy="random")
        click.echo("| Sequences a call | Call, µs | Recording adds, µs |\n|--:|--:|--:|")
        for size in (1, 32, 256):
            plain, extra = _call_seconds(tuned.bundle.read_bytes(), size)
            click.echo(f"| {size} | {plain * 1e6:.1f} | {extra * 1e6:.2f} |")
        history = "".join(json.dumps(record) + "\n" for record in _enlarged(server, trials))
        started = time.perf_counter()
        headers = {"Content-Type": "application/x-ndjson"}
        request = {"content": history, "headers": headers, "timeout": 600, "trust_env": False}
        httpx.post(f"{server.url}/v1/history", **request).raise_for_status()
        click.echo(f"\nImporting {trials:,} trials took {time.perf_counter() - started:.1f} s.")
        times = list(_opening_seconds(f"{server.url}/jobs/large", 7))
        click.echo(f"Their job's page opened in {statistics.median(times):.2f} s; at worst, {max(times):.2f} s.")


def _enlarged(server: Server, count: int) -> list[dict[str, Any]]:
    """An export of a made-up job: the real one's trials over and over, with noise on their times."""
    lines = httpx.get(f"{server.url}/v1/history", trust_env=False).text.splitlines()
    header, *records, _ = (json.loads(line) for line in lines)
    kept = [record for record in records if record["type"] != "best"]
    for record in kept:
        record |= {"job": {"id": "large", "trials_done": count}, "trial": {"job_id": "large"}}.get(record["type"], {})
    timed = [record for record in kept if record.get("number") and "seconds" in record]
    rng, last = random.Random(0), max(record["number"] for record in kept if record.get("number"))
    for number in range(last + 1, count + 1):
        model, noise = rng.choice(timed), rng.lognormvariate(0, 0.03)
        times = {name: model[name] * noise for name in ("seconds", "relative")}
        place = {"id": 10**6 + number, "number": number, "finished_at": model["finished_at"] + number}
        kept.append(model | times | place | {"predicted": rng.gauss(1, 0.1) / model["relative"], "bundle_digest": None})
    return [header, *kept, {"type": "end", "records": len(kept)}]


def _opening_seconds(url: str, repeats: int) -> Iterator[float]:
    """From an empty cache, until both charts, the knobs and the table are drawn."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(repeats):
            with browser.new_context() as context:
                page, started = context.new_page(), time.perf_counter()
                page.goto(url)
                while not page.evaluate(f"Boolean(({_ALL_DRAWN})())"):
                    if time.perf_counter() > started + 60:
                        raise RuntimeError(f"the page did not finish: {page.inner_text('main')[:500]}")
                    time.sleep(0.01)
                yield time.perf_counter() - started


def _call_seconds(bundle: bytes, size: int) -> tuple[float, float]:
    """A plain call, and what recording adds to it, in turns that are long enough to include the counting."""
    plain, recording = ragtune.load(bundle), ragtune.load(bundle)
    recording.record_lengths()
    offsets = np.cumsum([0, *np.random.default_rng(0).integers(1, 8, size)])
    arrays = dict.fromkeys("qkv", np.ones((offsets[-1], 2, 16), np.float32)) | {"offsets": offsets}
    calls = 4 * 8192 // (size + 16)
    turns = [
        [SelfTimed(lambda kernel=kernel: timeit.timeit(lambda: kernel(**arrays), number=calls) / calls)]
        for kernel in (plain, recording)
    ]
    without, with_it = time_in_turns(turns, Effort(0.0, 31))
    return without.seconds, with_it.seconds - without.seconds


if __name__ == "__main__":
    main()
