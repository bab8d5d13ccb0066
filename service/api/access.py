"""Who is calling, and what their role allows.

`Guard` finds the caller before a body is read. A public route needs a reader to GET and a user for anything else;
one that needs more, or the caller's name, takes a parameter such as `caller: Admin`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, Request
from sqlalchemy import Connection

from db import tokens
from ragtune.network import bearer_of
from service.context import Service
from service.errors import Forbidden

Role = Literal["admin", "user", "reader", "device"]

_ALLOWED = {
    "reader": ("reader", "user", "admin"),
    "user": ("user", "admin"),
    "admin": ("admin",),
    "device": ("device", "admin"),
}


@dataclass(frozen=True)
class Caller:
    name: str
    role: str
    token_id: int | None = None
    """None for the stack's own command and board, and for anyone while the service is open."""


OPEN = Caller("local", "admin")


def identify(service: Service, secret: str, exposed: bool) -> Caller | None:
    """None if the service needs a token, and this is not one."""
    if role := service.own_tokens.get(tokens.digest_of(secret)):
        return Caller(OPEN.name, role)

    def look_up(connection: Connection) -> Caller | None:
        if secret and (token := tokens.live(connection, secret)):
            return Caller(token.name, token.role, token.id)
        return None if exposed or tokens.any_made(connection) else OPEN

    return service.database.glance(look_up)


def is_still_known(request: Request) -> bool:
    """False once the request's token is revoked, or the service that was open to it needs one."""
    state = request.app.state
    return identify(state.service, bearer_of(request.headers), state.exposed) is not None


def _check(request: Request, needed: Role) -> Caller:
    caller: Caller = request.state.caller
    if caller.role not in _ALLOWED[needed]:
        raise Forbidden(f"this needs a token with the role {needed}, and {caller.name} has the role {caller.role}")
    return caller


def _needs(role: Role) -> Callable[[Request], Awaitable[Caller]]:
    async def dependency(request: Request) -> Caller:
        return _check(request, role)

    return dependency


async def by_method(request: Request) -> None:
    if hasattr(request.state, "caller"):
        _check(request, "reader" if request.method in ("GET", "HEAD") else "user")


Reader = Annotated[Caller, Depends(_needs("reader"))]
User = Annotated[Caller, Depends(_needs("user"))]
Admin = Annotated[Caller, Depends(_needs("admin"))]
Board = Annotated[Caller, Depends(_needs("device"))]
