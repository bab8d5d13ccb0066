"""`ragtune token`"""

from __future__ import annotations

import click

from ragtune import Client
from ragtune.errors import InputError
from service.cli.connect import with_client
from service.cli.devices import withdraw_option
from service.cli.output import print_json, print_table


@click.group()
def token() -> None:
    """Create, list and revoke tokens.

    Without --server these use the service's database directly, and need no token.
    """


@token.command()
@click.option("--role", type=click.Choice(["admin", "user", "reader", "device"]), required=True)
@click.option("--name", required=True, help="Whose it is, as jobs and records will show.")
@with_client
def create(client: Client, role: str, name: str, as_json: bool) -> None:
    """Print a new token. It is not stored, and cannot be shown again."""
    made = client.create_token(name, role)
    if as_json:
        print_json(made)
    else:
        click.echo(made.token)


@token.command("list")
@with_client
def list_tokens(client: Client, as_json: bool) -> None:
    """List the tokens' names and roles."""
    found = client.tokens()
    if as_json:
        print_json(found)
        return
    rows = [(one.id, one.name, one.role, one.created_at[:10], (one.revoked_at or "-")[:10]) for one in found]
    print_table([("ID", "NAME", "ROLE", "CREATED", "REVOKED"), *rows])


@token.command()
@click.argument("name", metavar="NAME_OR_ID")
@withdraw_option
@with_client
def revoke(client: Client, name: str, withdraw: bool, as_json: bool) -> None:
    """Stop a token from working, and cut off its boards."""
    revoked = client.revoke_token(_id_of(client, name), withdraw)
    if as_json:
        print_json(revoked)
    else:
        more = f", and {revoked.trials_withdrawn} trials are withdrawn" if withdraw else ""
        click.echo(f"token {revoked.id} ({revoked.name}) is revoked{more}")


def _id_of(client: Client, name: str) -> int:
    matches = [one for one in client.tokens() if name in (one.name, str(one.id))]
    matches = [one for one in matches if not one.revoked_at] or matches
    if not matches:
        raise InputError(f"there is no token {name!r}: see `ragtune token list`")
    if len(matches) > 1:
        raise InputError(f"several tokens match {name!r}: give one's id, from {', '.join(str(m.id) for m in matches)}")
    return int(matches[0].id)
