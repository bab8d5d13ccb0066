"""`ragtune worker`"""

from __future__ import annotations

import os
import sys

import click

from ragtune.errors import InputError
from service.cli.connect import server_options
from service.cli.output import json_option


@click.command()
@server_options
@click.option("--backend", default="cpu", show_default=True, help="cpu, cuda, opencl or fpga; cuda:1 picks a GPU.")
@click.option("--part", help="The FPGA to simulate.  [default: xc7z020]")
@click.option("--name", help="The board's name. The default starts with the host's name.")
@click.option(
    "--cores",
    metavar="LIST",
    multiple=True,
    help="CPUs to offer, such as 0-3, big or little. Repeat it for several boards.",
)
@click.option("--no-build", is_flag=True, help="Only check and time. Other workers build for this board.")
@click.option("--build-only", is_flag=True, help="Only build, for boards that run with --no-build.")
@click.option("--emulate", metavar="CORE", help="Run this ARM core's kernels under qemu, such as cortex-a76.")
@json_option
def worker(
    server: str | None,
    token: str | None,
    backend: str,
    part: str | None,
    name: str | None,
    cores: tuple[str, ...],
    no_build: bool,
    build_only: bool,
    emulate: str | None,
    as_json: bool,
) -> None:
    """Offer this machine to a service as a board."""
    if not server:
        raise InputError("name the service with --server URL or RAGTUNE_SERVER")
    arguments = [f"--server={server}", f"--backend={backend}", f"--name={name or ''}"]
    flags = {"--json": as_json, "--no-build": no_build, "--build-only": build_only}
    arguments += [flag for flag, is_set in flags.items() if is_set]
    arguments += [] if emulate is None else [f"--emulate={emulate}"]
    arguments += [] if part is None else [f"--part={part}"]
    arguments += [f"--cores={cpus}" for cpus in cores]
    # The token goes in the environment, where other users cannot read it.
    environment = os.environ | {"RAGTUNE_TOKEN": token or ""}
    os.execve(sys.executable, [sys.executable, "-P", "-m", "workers", *arguments], environment)
