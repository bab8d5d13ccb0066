"""Reaching a service: the one named, or else an embedded stack that lasts as long as the command."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from ragtune import Client
from ragtune.errors import InputError
from service.cli.options import together
from service.cli.output import json_option
from service.embedded.stack import Stack, running
from service.settings import Settings


def _trust(_: click.Context, __: click.Parameter, path: str | None) -> None:
    """Every connection reads the setting, in this process and in those that it starts."""
    if path:
        os.environ["RAGTUNE_CA_FILE"] = os.path.abspath(path)


server_options = together(
    click.option("--server", metavar="URL", envvar="RAGTUNE_SERVER", help="A service to use. [RAGTUNE_SERVER]"),
    click.option("--token", metavar="TOKEN", envvar="RAGTUNE_TOKEN", help="Its token. [RAGTUNE_TOKEN]"),
    click.option(
        "--ca-file", metavar="FILE", expose_value=False, callback=_trust, help="Its private CA. [RAGTUNE_CA_FILE]"
    ),
)


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """For a command that only calls the API. It gets a `client` first, and `as_json`."""

    @server_options
    @json_option
    @functools.wraps(command)
    def run(server: str | None, token: str | None, **options: Any) -> None:
        with connected(server, token) as (client, _):
            command(client, **options)

    return run


@contextmanager
def connected(
    server: str | None, token: str | None, tuning: bool = False, backend: str | None = None, cpu_too: bool = False
) -> Iterator[tuple[Client, Stack | None]]:
    if server and backend:
        raise InputError("--backend is for this machine's own board: with --server, pick a board by --device")
    if server:
        with Client(server, token) as client:
            yield client, None
        return
    settings = Settings.from_environment()
    logging.basicConfig(filename=settings.folder("logs") / "api.log", format="%(asctime)s %(name)s: %(message)s")
    logging.raiseExceptions = False  # Else, on a full disk, each line that is lost prints a traceback.
    with (
        running(settings, search=tuning, worker=tuning, backend=backend, cpu_too=cpu_too) as stack,
        Client(stack.url, stack.token) as client,
    ):
        yield client, stack
