"""Submitting a job from the command line, and following it to its end."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ragtune import Client, Job, Workload
from ragtune.connection import is_transient
from ragtune.errors import InputError, JobError, RagtuneError, ServiceError
from ragtune.rest import RESTART_SECONDS
from ragtune.runtime.executors import EXECUTORS, usual_backend
from service.cli.kinds import kind_of
from service.cli.output import note, print_json
from service.cli.progress import JobProgress
from service.cli.signals import StopRequest
from service.embedded.stack import Stack
from tuner.backends import backend_of

_POLL_SECONDS = 0.25


def run_job(
    client: Client,
    stack: Stack | None,
    stop: StopRequest,
    workload: Workload,
    request: dict[str, Any],
    backend: str | None,
    what: str,
    out: Path | None,
    as_json: bool,
    **more: Any,
) -> None:
    """Submit it, follow it, save its bundle and print the result.

    `request` is from `job_options`, and `more` joins the JSON.
    """
    # Naming the usual back end is the same as naming none: the service then picks a board.
    if stack and backend not in (None, usual_backend(EXECUTORS)) and not request["devices"]:
        request = request | {"devices": [_attached_class(client, stack, backend, stop)]}
    if stack and request["devices"]:
        require_boards(client, stack, request["devices"], stop)
    job = client.submit(workload, **request, idempotency_key=stack.watch.new_key() if stack else None)
    note(f"job {job.id}: tuning {what}")
    if job.get("note"):
        note(job.note)
    follow(job, stack, stop)
    if as_json:
        print_json(job | more)
    if job.state == "failed":
        raise (InputError if job.bad_input else JobError)(job.error)
    if not job.results:
        raise JobError("the job was cancelled before any schedule was timed")
    if out:
        try:
            job.download(out)
        except RagtuneError as error:
            advice = f"the result is stored, and `ragtune best {job.workload_hash} --out FILE` saves the best"
            raise RagtuneError(f"{error}; {advice}") from None
    if not as_json:
        kind_of(job).print_job(job, out)


def _attached_class(client: Client, stack: Stack, backend: str, stop: StopRequest) -> str:
    """Another command's board may share this home, and must not take the job."""
    wanted = backend_of(backend).local_target(backend).device_class
    while not stop and not any(each.device_class == wanted and each.state != "offline" for each in client.devices()):
        stack.keep_alive()
        time.sleep(_POLL_SECONDS)
    return wanted


def require_boards(client: Client, stack: Stack, names: Sequence[str], stop: StopRequest) -> None:
    """No other board will attach to a stack that this command started, so a job must not wait for one."""
    while not (online := [board for board in client.devices() if board.state != "offline"]) and not stop:
        stack.keep_alive()
        time.sleep(_POLL_SECONDS)
    known = sorted({name for board in online for name in (board.name, board.device_class)})
    for name in names:
        if online and name not in known:
            is_backend = name.partition(":")[0] in EXECUTORS
            hint = f". For a back end of this machine, give --backend {name}" if is_backend else ""
            raise InputError(f"there is no device {name!r} here: the choices are {', '.join(known)}{hint}")


def follow(job: Job, stack: Stack | None, stop: StopRequest) -> None:
    with JobProgress() as progress:
        heard_at = time.monotonic()
        while not job.ended:
            progress.show(job)
            time.sleep(_POLL_SECONDS)
            if stack:
                stack.keep_alive()
            try:
                if stop:
                    job.cancel()
                else:
                    job.refresh()
                heard_at = time.monotonic()
            except ServiceError as error:
                if stop or not is_transient(error) or time.monotonic() > heard_at + RESTART_SECONDS:
                    raise
