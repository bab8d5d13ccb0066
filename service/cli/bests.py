"""`ragtune bests`, `promote`, `pin`, `unpin` and `rollback`"""

from __future__ import annotations

from typing import Any

import click

from ragtune.limits import MAX_PAGE, MAX_THREADS
from service.cli.connect import Command, connected, server_options
from service.cli.output import duration, json_option, knobs, print_json, print_table

_hash_argument = click.argument("workload_hash", metavar="HASH")


def _change_options(command: Command) -> Command:
    device = click.option("--device", metavar="NAME", help="A board or a class; needed if several have a best.")
    threads = click.option("--threads", type=click.IntRange(1, MAX_THREADS), help="Needed if several were tuned for.")
    note = click.option("--note", metavar="TEXT", help="Why, for the record.")
    expected = click.option(
        "--expected-change", type=click.IntRange(min=0), metavar="ID", help="Refuse unless this is the latest change."
    )
    return _hash_argument(device(threads(note(expected(server_options(json_option(command)))))))


def _choice_options(command: Command) -> Command:
    trial = click.option("--trial", type=click.IntRange(min=1), metavar="ID", help="A trial, by its id.")
    return trial(click.option("--job", metavar="JOB", help="A job, for its result.")(command))


def _change(verb: str, workload_hash: str, server: str | None, token: str | None, as_json: bool, **body: Any) -> None:
    body = {name: value for name, value in body.items() if value is not None}
    with connected(server, token) as (client, _):
        served = client._connection.json("POST", f"{client._path_of(workload_hash)}/{verb}", json=body)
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
def promote(**given: Any) -> None:
    """Serve a trial's schedule, or a job's result, until a job finds a faster one."""
    _change("promote", **given)


@click.command()
@_choice_options
@_change_options
def pin(**given: Any) -> None:
    """Keep the served schedule, or the one named, whatever jobs and imports find."""
    _change("pin", **given)


@click.command()
@_change_options
def unpin(**given: Any) -> None:
    """Let jobs replace the served schedule again."""
    _change("unpin", **given)


@click.command()
@click.option("--pin", is_flag=True, help="Pin it too, so that no job undoes this.")
@_change_options
def rollback(**given: Any) -> None:
    """Serve the schedule that was served before this one. Each call goes one further back."""
    _change("rollback", **given)


@click.command("bests")
@_hash_argument
@click.option("--limit", type=click.IntRange(1, MAX_PAGE), default=20, show_default=True, help="Changes to list.")
@server_options
@json_option
def list_bests(workload_hash: str, limit: int, server: str | None, token: str | None, as_json: bool) -> None:
    """List what has been served for a workload, and who changed it, newest first."""
    with connected(server, token) as (client, _):
        changes = client._connection.json("GET", f"{client._path_of(workload_hash)}/bests", params={"limit": limit})
    if as_json:
        print_json(changes["items"])
        return
    rows = [("WHEN (UTC)", "WHAT", "WHO", "DEVICE", "THREADS", "TRIAL", "TIME", "CHANGE", "NOTE")]
    for row in changes["items"]:
        what = row["reason"] + (" (withdrawn)" if row["withdrawn"] else "")
        source = (row["created_at"][:19].replace("T", " "), what, row["actor"] or f"job {row['job_id']}")
        time = f"{duration(row['seconds'], row['timing'])}, {row['speedup']:.2f}x"
        rows.append((*source, row["device_class"], row["threads"], row["trial_id"], time, row["id"], row["note"] or ""))
    print_table(rows)
