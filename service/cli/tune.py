"""`ragtune tune`"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from service.cli.backends import backend_option
from service.cli.connect import connected, server_options
from service.cli.following import run_job
from service.cli.job_options import job_options
from service.cli.kinds import kind_of
from service.cli.output import check_not_an_input, json_option, out_option
from service.cli.signals import StopRequest
from service.cli.workload_options import load_workload, workload_options


@click.command()
@workload_options
@job_options
@backend_option
@out_option
@server_options
@json_option
def tune(
    path: str,
    lengths: str | None,
    columns: Sequence[str],
    batch_size: str | None,
    backend: str | None,
    out: Path | None,
    server: str | None,
    token: str | None,
    as_json: bool,
    **request: Any,
) -> None:
    """Search for a workload's fastest schedule.

    Ctrl-C stops the search and keeps the best so far. A later job starts from what is stored.
    """
    check_not_an_input(out, path, lengths)
    workload = load_workload(path, lengths, columns, batch_size)
    stop, cpu_too = StopRequest(), kind_of(workload).needs_cpu_too(backend)
    with connected(server, token, tuning=True, backend=backend, cpu_too=cpu_too) as (client, stack):
        run_job(client, stack, stop, workload, request, backend, workload.operator.kind, out, as_json)
