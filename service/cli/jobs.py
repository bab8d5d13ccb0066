"""`ragtune jobs` and `ragtune cancel`"""

from __future__ import annotations

import itertools

import click

from ragtune import Client
from service.cli.connect import with_client
from service.cli.options import label_option
from service.cli.output import print_json, print_table


@click.command()
@click.option("--limit", type=click.IntRange(1, 1_000_000), default=20, show_default=True, help="Jobs to list.")
@label_option("Only jobs with this label. It repeats, and all must match.")
@with_client
def jobs(client: Client, limit: int, labels: dict[str, str], as_json: bool) -> None:
    """List jobs, newest first."""
    found = list(itertools.islice(client.jobs(labels=labels), limit))
    if as_json:
        print_json(found)
        return
    rows = [("JOB", "STATE", "OPERATOR", "TRIALS", "SPEED-UP", "WORKLOAD")]
    for job in found:
        speedups = " ".join(f"{result.speedup:.2f}x" for result in job.results)
        rows.append((job.id, job.state, job.operator.kind, job.trials_done, speedups or "-", job.workload_hash))
    if any(job.get("labels") for job in found):  # A service of release 0.1.0 has no such field.
        column = ["LABELS", *(_as_words(job["labels"]) for job in found)]
        print_table([(*row, cell) for row, cell in zip(rows, column, strict=True)])
    else:
        print_table(rows)


def _as_words(labels: dict[str, str]) -> str:
    """Quoted where it must be, so that a label is one word on one line, and cannot steer the terminal."""
    words = (f"{key}={value}" for key, value in labels.items())
    return " ".join(word if word.isprintable() and " " not in word else repr(word) for word in words) or "-"


@click.command()
@click.argument("job_id", metavar="JOB")
@with_client
def cancel(client: Client, job_id: str, as_json: bool) -> None:
    """Stop a job, and keep its best so far."""
    job = client.job(job_id).cancel()
    if as_json:
        print_json(job)
    else:
        click.echo(f"job {job.id}: {job.state} after {job.trials_done} trials")
