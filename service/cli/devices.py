"""`ragtune devices`"""

from __future__ import annotations

import click

from service.cli.connect import connected, server_options
from service.cli.output import json_option, print_json, print_table

_COLUMNS = ("name", "state", "backend", "device_class", "cpus", "timing")


@click.command()
@server_options
@json_option
def devices(server: str | None, token: str | None, as_json: bool) -> None:
    """List the boards that have attached."""
    with connected(server, token) as (client, _):
        boards = client.devices()
    if as_json:
        print_json(boards)
    else:
        print_table([[name.upper() for name in _COLUMNS], *([board[name] for name in _COLUMNS] for board in boards)])
