"""`ragtune jobs` and `ragtune cancel`"""

from __future__ import annotations

import itertools

import click

from ragtune import Client
from service.cli.connect import with_client
from service.cli.output import print_json, print_table


@click.command()
@click.option("--limit", type=click.IntRange(1, 1_000_000), default=20, show_default=True, help="Jobs to list.")
@with_client
def jobs(client: Client, limit: int, as_json: bool) -> None:
    """List jobs, newest first."""
    found = list(itertools.islice(client.jobs(), limit))
    if as_json:
        print_json(found)
        return
    rows = [("JOB", "STATE", "OPERATOR", "TRIALS", "SPEED-UP", "WORKLOAD")]
    for job in found:
        speedups = " ".join(f"{result.speedup:.2f}x" for result in job.results)
        rows.append((job.id, job.state, job.operator.kind, job.trials_done, speedups or "-", job.workload_hash))
    print_table(rows)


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
