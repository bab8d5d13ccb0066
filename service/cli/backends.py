"""`--backend`: which of this machine's devices a command uses."""

from __future__ import annotations

import click

from ragtune.errors import InputError
from ragtune.runtime.gpu.device import open_device
from ragtune.runtime.manifest import Manifest
from service.cli.bundle_workload import threads_of
from tuner.backends.fpga.parts import part_in
from tuner.backends.fpga.tools import require_for


def _present(_: click.Context, __: click.Parameter, backend: str | None) -> str | None:
    if backend and (part := part_in(backend)):
        require_for(part)
    elif backend not in (None, "cpu"):
        open_device(backend)
    return backend


backend_option = click.option(
    "--backend",
    metavar="NAME",
    callback=_present,
    help="This machine's device to use: cpu, cuda[:N], opencl[:N] or fpga[:PART].",
)


def usual_device(manifest: Manifest) -> str:
    """The CPU, or if the bundle has nothing for one, its kind of GPU."""
    return min((library.target.backend for library in manifest.libraries), key=lambda name: name != "cpu")


def device_and_threads(manifest: Manifest, backend: str | None, threads: int | None) -> tuple[str, int]:
    device = backend or usual_device(manifest)
    if device == "cpu":
        return device, threads_of(manifest, threads)
    if part_in(device):
        raise InputError(
            "this times a real device, and an FPGA is simulated: `ragtune export --source` describes its design"
        )
    if threads not in (None, 1):
        raise InputError(f"--threads is for the CPU: leave it out for {device}")
    return device, 1
