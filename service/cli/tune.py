"""`ragtune tune`"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from ragtune import Client, Job, files
from ragtune.connection import is_transient
from ragtune.errors import InputError, JobError, ServiceError
from ragtune.limits import MAX_JOB_SECONDS, MAX_PRIORITY, MAX_THREADS, MAX_TRIALS
from ragtune.runtime.bundle import read_bundle
from service.cli.connect import Command, connected, server_options
from service.cli.output import duration, json_option, knobs, note, out_option, print_json, print_table
from service.cli.progress import JobProgress
from service.cli.signals import StopRequest
from service.cli.workloads import load_workload, workload_options
from service.embedded.stack import Stack

_POLL_SECONDS = 0.25
_RESTART_SECONDS = 60.0


def _parse_fix(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    held = {name.strip(): value for name, equals, value in (text.partition("=") for text in given) if equals}
    if len(held) != len(given):
        raise InputError(f"--fix takes KNOB=VALUE, once for each knob, not {' '.join(given)}")
    return held


def _read_schedule(_: click.Context, __: click.Parameter, path: str | None) -> dict[str, Any] | None:
    """An object of knobs, or what `ragtune best --json` prints."""
    if path is None:
        return None
    value = files.read_json(path)
    if not isinstance(value, dict):
        raise InputError(f"{files.display_name(path)} must hold a JSON object of knobs and their values")
    return value["schedule"] if isinstance(value.get("schedule"), dict) else value


def job_options(command: Command) -> Command:
    """The command gets the keyword arguments of `Client.submit`."""
    seconds = click.FloatRange(0, MAX_JOB_SECONDS, min_open=True)
    options = [
        click.option("--trials", type=click.IntRange(0, MAX_TRIALS), help="Schedules to try; 64 without a budget."),
        click.option("--seconds", type=seconds, help="End the search after this long."),
        click.option("--threads", type=click.IntRange(1, MAX_THREADS), default=1, help="Threads to tune for."),
        click.option("--device", "devices", metavar="NAME", multiple=True, help="A board or a class. It repeats."),
        click.option("--strategy", type=click.Choice(["model", "random"]), default="model", show_default=True),
        click.option("--seed", type=int, default=0, help="Seeds the search."),
        click.option(
            "--priority", type=click.IntRange(-MAX_PRIORITY, MAX_PRIORITY), default=0, help="Higher goes first."
        ),
        click.option("--fix", metavar="KNOB=VALUE", multiple=True, callback=_parse_fix, help="Hold a knob still."),
        click.option("--schedule", metavar="FILE", callback=_read_schedule, help="Time this one schedule."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@workload_options
@job_options
@out_option
@server_options
@json_option
def tune(
    path: str,
    lengths: str | None,
    columns: Sequence[str],
    batch_size: str | None,
    out: Path | None,
    server: str | None,
    token: str | None,
    as_json: bool,
    **request: Any,
) -> None:
    """Search for a workload's fastest schedule.

    Ctrl-C stops the search and keeps the best so far. A later job starts from what is stored.
    """
    workload = load_workload(path, lengths, columns, batch_size)
    stop = StopRequest()
    with connected(server, token, tuning=True) as (client, stack):
        if stack and request["devices"]:
            require_boards(client, stack, request["devices"], stop)
        job = client.submit(workload, **request)
        note(f"job {job.id}: tuning {workload.operator.kind}")
        with stack.watching(job.id) if stack else nullcontext():
            follow(job, stack, stop)
        if as_json:
            print_json(job)
        if job.state == "failed":
            raise (InputError if job.bad_input else JobError)(job.error)
        if not job.results:
            raise JobError("the job was cancelled before any schedule was timed")
        if out:
            job.download(out)
    if not as_json:
        _print_results(job)
        _print_usage(job, out)


def require_boards(client: Client, stack: Stack, names: Sequence[str], stop: StopRequest) -> None:
    """No other board will attach to a stack that this command started, so a job must not wait for one."""
    while not (online := [board for board in client.devices() if board.state != "offline"]) and not stop:
        stack.keep_alive()
        time.sleep(_POLL_SECONDS)
    known = sorted({name for board in online for name in (board.name, board.device_class)})
    for name in names:
        if online and name not in known:
            raise InputError(f"there is no device {name!r} here: the choices are {', '.join(known)}")


def follow(job: Job, stack: Stack | None, stop: StopRequest) -> None:
    with JobProgress() as progress:
        heard_at = time.monotonic()
        while not job.ended:
            progress.show(job)
            time.sleep(_POLL_SECONDS)
            if stack:
                stack.keep_alive()
            try:
                job.cancel() if stop else job.refresh()
                heard_at = time.monotonic()
            except ServiceError as error:
                if stop or not is_transient(error) or time.monotonic() > heard_at + _RESTART_SECONDS:
                    raise


def _print_results(job: Job) -> None:
    ending = "Stopped" if job.state == "cancelled" else "Tuned"
    click.echo(f"{ending} after {job.trials_done} trial{'' if job.trials_done == 1 else 's'}.")
    rows = [("workload", job.workload_hash)]
    for result in job.results:
        rows += [
            ("device", f"{result.device_class}, {result.threads} thread{'' if result.threads == 1 else 's'}"),
            ("schedule", knobs(result.schedule)),
            ("default", f"{duration(result.default_seconds, result.timing)} a batch"),
            ("best", f"{duration(result.best_seconds, result.timing)} a batch"),
            ("speed-up", f"{result.speedup:.2f}x over the default schedule"),
        ]
    print_table(rows)


def _print_usage(job: Job, out: Path | None) -> None:
    if out is None:
        click.echo(f"\nSave the best bundle with: ragtune best {job.workload_hash} --out {job.operator.kind}.ragtune")
    elif out.is_file():
        signature = read_bundle(out).manifest.signature
        constants = ", ".join(f"{name}={name}" for name in signature.constants)
        names = [*(one.name for one in signature.inputs if not one.constant), *signature.offsets]
        click.echo("\nimport ragtune")
        click.echo(f"kernel = ragtune.load({str(out)!r})" + (f".bind({constants})" if constants else ""))
        click.echo(f"out = kernel({', '.join(f'{name}={name}' for name in names)})")
