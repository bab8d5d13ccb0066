"""`ragtune jobs` and `ragtune cancel`"""

from __future__ import annotations

import itertools

import click

from service.cli.connect import connected, server_options
from service.cli.output import json_option, print_json, print_table


@click.command()
@click.option("--limit", type=click.IntRange(1, 1_000_000), default=20, show_default=True, help="Jobs to list.")
@server_options
@json_option
def jobs(limit: int, server: str | None, token: str | None, as_json: bool) -> None:
    """List jobs, newest first."""
    with connected(server, token) as (client, _):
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
@server_options
@json_option
def cancel(job_id: str, server: str | None, token: str | None, as_json: bool) -> None:
    """Stop a job, and keep its best so far."""
    with connected(server, token) as (client, _):
        job = client.job(job_id).cancel()
    if as_json:
        print_json(job)
    else:
        click.echo(f"job {job.id}: {job.state} after {job.trials_done} trials")
