"""`ragtune bests`, `promote`, `pin`, `unpin` and `rollback`"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import click

from ragtune import Client
from ragtune.limits import MAX_PAGE, MAX_THREADS
from ragtune.records import Record
from service.cli.connect import with_client
from service.cli.options import together
from service.cli.output import duration, knobs, print_json, print_table

_hash_argument = click.argument("workload_hash", metavar="HASH")
_change_options = together(
    _hash_argument,
    click.option("--device", metavar="NAME", help="A board or a class; needed if several have a best."),
    click.option("--threads", type=click.IntRange(1, MAX_THREADS), help="Needed if several were tuned for."),
    click.option("--note", metavar="TEXT", help="Why, for the record."),
    click.option(
        "--expected-change", type=click.IntRange(min=0), metavar="ID", help="Refuse unless this is the latest change."
    ),
    with_client,
)
_choice_options = together(
    click.option("--trial", type=click.IntRange(min=1), metavar="ID", help="A trial, by its id."),
    click.option("--job", metavar="JOB", help="A job, for its result."),
)


def _change(change: Callable[..., Record], workload_hash: str, as_json: bool, **options: Any) -> None:
    served = change(workload_hash, **options)
    if as_json:
        print_json(served)
        return
    rows = [("device", f"{served['device_class']}, threads {served['threads']}"), ("serves", knobs(served["schedule"]))]
    rows.append(
        ("time", f"{duration(served['seconds'], served['timing'])} a batch, {served['speedup']:.2f}x the default")
    )
    print_table([*rows, ("pinned", f"by {served['actor']}" if served["pinned"] else "no")])


@click.command()
@_choice_options
@_change_options
def promote(client: Client, **given: Any) -> None:
    """Serve a trial's schedule, or a job's result, until a job finds a faster one."""
    _change(client.promote, **given)


@click.command()
@_choice_options
@_change_options
def pin(client: Client, **given: Any) -> None:
    """Keep the served schedule, or the one named, whatever jobs and imports find."""
    _change(client.pin, **given)


@click.command()
@_change_options
def unpin(client: Client, **given: Any) -> None:
    """Let jobs replace the served schedule again."""
    _change(client.unpin, **given)


@click.command()
@click.option("--pin", is_flag=True, help="Pin it too, so that no job undoes this.")
@_change_options
def rollback(client: Client, **given: Any) -> None:
    """Serve the schedule that was served before this one. Each call goes one further back."""
    _change(client.rollback, **given)


@click.command("bests")
@_hash_argument
@click.option("--limit", type=click.IntRange(1, MAX_PAGE), default=20, show_default=True, help="Changes to list.")
@with_client
def list_bests(client: Client, workload_hash: str, limit: int, as_json: bool) -> None:
    """List what has been served for a workload, and who changed it, newest first."""
    changes = list(itertools.islice(client.bests(workload_hash), limit))
    if as_json:
        print_json(changes)
        return
    rows = [("WHEN (UTC)", "WHAT", "WHO", "DEVICE", "THREADS", "TRIAL", "TIME", "CHANGE", "NOTE")]
    for row in changes:
        what = row["reason"] + (" (withdrawn)" if row["withdrawn"] else "")
        source = (row["created_at"][:19].replace("T", " "), what, row["actor"] or f"job {row['job_id']}")
        time = f"{duration(row['seconds'], row['timing'])}, {row['speedup']:.2f}x"
        rows.append((*source, row["device_class"], row["threads"], row["trial_id"], time, row["id"], row["note"] or ""))
    print_table(rows)
