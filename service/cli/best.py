"""`ragtune best`"""

from __future__ import annotations

from pathlib import Path

import click

from ragtune import Client
from ragtune.errors import InputError
from ragtune.limits import MAX_THREADS
from service.cli.connect import with_client
from service.cli.gains import gain_rows
from service.cli.output import duration, knobs, out_option, print_json, print_table
from service.models.knobs import of_kernel


@click.command()
@click.argument("workload_hash", metavar="HASH")
@click.option("--device", metavar="NAME", help="A board or a class; needed if several classes have results.")
@click.option("--threads", type=click.IntRange(1, MAX_THREADS), help="The fewest that were tuned for, if not given.")
@click.option("--predict", is_flag=True, help="If it was never tuned, show the cost model's choice.")
@out_option
@with_client
def best(
    client: Client,
    workload_hash: str,
    device: str | None,
    threads: int | None,
    predict: bool,
    out: Path | None,
    as_json: bool,
) -> None:
    """Show a workload's best schedule, and save its bundle."""
    found = client.best(workload_hash, device, threads, predict)
    if out and found.match == "predicted":
        raise InputError("a predicted schedule is not built: save it with --json, and give it to `tune --schedule`")
    if out:
        client.download(workload_hash, out, device, threads)
    if as_json:
        print_json(found)
        return
    rows = [
        ("match", found.match + (", pinned" if found.get("pinned") else "")),
        ("device", found.device_class),
        ("threads", found.threads),
    ]
    kernels = sorted({int(number) for name in found.schedule if (number := name.partition(".")[0]).isdecimal()})
    rows += [(f"kernel {at}", knobs(of_kernel(found.schedule, at))) for at in kernels]
    if not kernels:
        rows.append(("schedule", knobs(found.schedule)))
    if found.seconds:
        rows.append(("default", f"{duration(found.default_seconds, found.timing)} a batch"))
        rows.append(("best", f"{duration(found.seconds, found.timing)} a batch, on {found.device}"))
        rows += gain_rows(found, found.seconds)
    elif found.match == "predicted":
        rows.append(("speed-up", f"{found.predicted_speedup:.2f}x over the default schedule (predicted, not measured)"))
    elif found.tuned_workload_hash:
        rows.append(("tuned for", found.tuned_workload_hash))
    print_table(rows)
