"""`--backend`: which of this machine's devices a command uses."""

from __future__ import annotations

from collections.abc import Sequence

import click

from ragtune.errors import InputError
from ragtune.runtime.bundle import Bundle
from ragtune.runtime.executors import usual_backend
from ragtune.runtime.executors.base import get_executor
from service.cli.bundle_workload import threads_of
from tuner.backends import backend_of


def _present(_: click.Context, __: click.Parameter, backend: str | None) -> str | None:
    if backend is not None:
        backend_of(backend).local_target(backend)
    return backend


backend_option = click.option(
    "--backend",
    metavar="NAME",
    callback=_present,
    help="This machine's device to use: cpu, cuda[:N], cuda:interpreter, opencl[:N] or fpga[:PART].",
)


def device_and_threads(kernels: Sequence[Bundle], backend: str | None, threads: int | None) -> tuple[str, int]:
    """For a command that times a bundle of these kernels. A model that has an accelerator's is that one's."""
    backends = [kernel.manifest.backends for kernel in kernels]
    usual = [usual_backend(each) for each in backends]
    device = backend or next((name for name in usual if get_executor(name).is_simulated), usual[0])
    executor = get_executor(device)
    if executor.is_simulated:
        advice = "`ragtune export --source` describes its design"
        raise InputError(f"this times a real device, and {executor.title} is simulated: {advice}")
    if executor.takes_threads:
        return device, threads_of(kernels, threads, device)
    if threads not in (None, 1):
        raise InputError(f"--threads is for the CPU: leave it out for {device}")
    return device, 1
