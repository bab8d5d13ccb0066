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
@click.option("--backend", default="cpu", show_default=True, help="The kind of device to offer.")
@click.option("--name", help="The board's name; the host's name if not given.")
@click.option(
    "--cores", metavar="LIST", multiple=True, help="CPUs to offer, such as 0-3. Repeat it for several boards."
)
@json_option
def worker(
    server: str | None, token: str | None, backend: str, name: str | None, cores: tuple[str, ...], as_json: bool
) -> None:
    """Offer this machine to a service as a board."""
    if not server:
        raise InputError("name the service with --server URL or RAGTUNE_SERVER")
    arguments = [f"--server={server}", f"--backend={backend}", f"--name={name or ''}", *(["--json"] if as_json else [])]
    arguments += [f"--cores={cpus}" for cpus in cores]
    # The token goes in the environment, where other users cannot read it.
    environment = os.environ | {"RAGTUNE_TOKEN": token or ""}
    os.execve(sys.executable, [sys.executable, "-P", "-m", "workers", *arguments], environment)
