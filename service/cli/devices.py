"""`ragtune devices` and `ragtune device`"""

from __future__ import annotations

import time

import click

from ragtune import Client
from ragtune.records import Record
from service.cli.connect import with_client
from service.cli.output import print_json, print_table

withdraw_option = click.option("--withdraw", is_flag=True, help="Also withdraw what the board built or timed.")


@click.command()
@with_client
def devices(client: Client, as_json: bool) -> None:
    """List the boards that have attached."""
    boards = client.devices()
    if as_json:
        print_json(boards)
        return
    rows = [("NAME", "STATE", "LOAD", "DRIFT", "BACKEND", "DEVICE_CLASS", "CPUS", "TIMING", "")]
    for one in boards:
        drift = "-" if one.control_drift is None else f"{one.control_drift:+.0%}"
        facts = one.backend, one.device_class, one.cpus, one.timing, _remarks(one)
        rows.append((one.name, one.state, f"{one.load:.0%}", drift, *facts))
    print_table(rows)


def _remarks(board: Record) -> str:
    role = {"measure": "does not build", "build": f"builds for {', '.join(board.builds_for)}"}.get(board.role)
    throttling = board.throttling and f"throttled: {board.throttling}"
    return " ".join("; ".join(filter(None, (board.reason, throttling, role))).split())


@click.group()
def device() -> None:
    """Drain, resume or revoke a board."""


@device.command()
@click.argument("name")
@click.option("--wait", is_flag=True, help="Return only when the board is idle.")
@with_client
def drain(client: Client, name: str, wait: bool, as_json: bool) -> None:
    """Let a board finish what it holds, and give it no more."""
    board = client.drain(name)
    while wait and board.state == "draining":
        time.sleep(0.5)
        board = next(one for one in client.devices() if one.name == name)
    _show(board, as_json)


@device.command()
@click.argument("name")
@with_client
def resume(client: Client, name: str, as_json: bool) -> None:
    """End a board's drain or quarantine."""
    _show(client.resume(name), as_json)


@device.command()
@click.argument("name")
@withdraw_option
@with_client
def revoke(client: Client, name: str, withdraw: bool, as_json: bool) -> None:
    """Cut off a board, by revoking its token. Other boards that share the token are cut off too."""
    board = client.revoke_device(name, withdraw)
    _show(board, as_json, f", and {board.trials_withdrawn} trials are withdrawn" if withdraw else "")


def _show(board: Record, as_json: bool, more: str = "") -> None:
    held = f"{board.hold} and " if board.state == "offline" and board.get("hold") else ""
    if as_json:
        print_json(board)
    else:
        click.echo(f"{board.name} is {held}{board.state}{more}")
