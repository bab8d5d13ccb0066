"""A measuring child's main loop: `python -m workers.measuring.child ROLE CHANNEL LIFELINE [MODULE...]`."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import importlib
import math
import os
import resource
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from measure import cores
from ragtune.errors import RagtuneError
from tuner.backends import get_backend
from tuner.trial import Failure
from wire.lifetime import volunteer_for_oom_kill
from workers.devices import device_of
from workers.measuring import figures
from workers.measuring.messages import (
    Announce,
    BuildRequest,
    Built,
    FinaliseRequest,
    KernelRunner,
    ModelPaddingRequest,
    ModelRequest,
    ModelRooflineRequest,
    PaddingRequest,
    PlanRequest,
    RooflineRequest,
    RunRequest,
    Step,
)


def build(announce: Announce, request: BuildRequest | FinaliseRequest) -> Built:
    task, device = request.task, device_of(request.task)
    announce(Step("waiting for a core", math.inf))
    asked = time.perf_counter()
    with cores.spare():
        started = time.perf_counter()
        if isinstance(request, FinaliseRequest):
            assert device.finalise
            announce(Step("being finalised", device.build_seconds))
            bundle = device.finalise(request.bundle)
        else:
            announce(Step("building", device.build_seconds))
            backend = get_backend(request.target.backend)
            bundle = backend.build(task.workload.operator, request.schedule, request.target, task.threads)
    return Built(bundle, {"wait": started - asked, "build": time.perf_counter() - started})


def _with_the_compiler(announce: Announce, request: object) -> object:
    """A roofline is measured here, since the loop that finds a core's peak is compiled."""
    if isinstance(request, RooflineRequest):
        return figures.kernel_roofline(announce, request)
    if isinstance(request, ModelRooflineRequest):
        return figures.whole_model_roofline(announce, request)
    assert isinstance(request, BuildRequest | FinaliseRequest)
    return build(announce, request)


def _run(announce: Announce, runners: dict[type, KernelRunner], request: RunRequest | PaddingRequest) -> object:
    """A runner is kept, since it keeps the task's references and its control."""
    device = device_of(request.task)
    if type(device) not in runners:
        runners.clear()
        runners[type(device)] = device.runner(announce)
    runner = runners[type(device)]
    return runner.padding(request) if isinstance(request, PaddingRequest) else runner(request)


def _run_model(announce: Announce, request: ModelRequest | ModelPaddingRequest | PlanRequest) -> object:
    from workers.measuring.planning import plan_model
    from workers.measuring.whole_model import check_and_time, time_padding

    if isinstance(request, PlanRequest):
        return plan_model(announce, request)
    return check_and_time(announce, request) if isinstance(request, ModelRequest) else time_padding(announce, request)


def _die_with_parent(lifeline: int) -> None:
    """End this process group, linkers included, when the parent's end of the pipe closes.

    Linux sends the signal itself, so it works inside native code too. Unlike PR_SET_PDEATHSIG, it does not fire when
    merely the thread that started us ends.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        select.select([lifeline], [], [])
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main(role: str, channel: int, lifeline: int, preloaded: Sequence[str]) -> None:
    _die_with_parent(lifeline)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    volunteer_for_oom_kill()
    os.set_inheritable(channel, False)
    connection = Connection(channel)
    cores.on_long_wait = lambda words: connection.send(Step("waiting for a core", math.inf, waiting_for=words))
    for module in preloaded:
        importlib.import_module(module)
    handle: Callable[[Any], object]
    if role == "build":
        handle = functools.partial(_with_the_compiler, connection.send)
    elif role == "whole":
        handle = functools.partial(_run_model, connection.send)
    elif role == "peer":
        handle = functools.partial(figures.time_peer, connection.send)
    else:
        handle = functools.partial(_run, connection.send, {})
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv()
            try:
                answer: object = handle(request)
            except Exception as error:
                named = isinstance(error, RagtuneError)
                detail = str(error) if named else "".join(traceback.format_exception_only(error))
                answer = Failure("build_error" if role == "build" else "crash", detail.strip()[-2000:])
            connection.send(answer)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
