"""/v1/tokens and /v1/whoami"""

import logging
from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from db import tokens
from db.models import Token
from ragtune.validation import Counted
from service.api.access import OPEN, Admin, Reader, Role
from service.api.devices import Withdraw
from service.api.paging import Page, Window
from service.api.parameters import RowId, TheService
from service.errors import NotFound
from service.fleet import revoking
from service.views import TokenView

log = logging.getLogger(__name__)
router = APIRouter(prefix="/v1", tags=["tokens"])


class TokenRequest(Counted):
    model_config = ConfigDict(extra="forbid")

    name: Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f]+$")]
    role: Role


class NewToken(TokenView):
    token: str


class RevokedToken(TokenView):
    trials_withdrawn: int


class Identity(BaseModel):
    name: str
    role: str
    open: bool


@router.get("/whoami")
def get_identity(caller: Reader) -> Identity:
    """`open` is true while the service needs no token."""
    return Identity(name=caller.name, role=caller.role, open=caller is OPEN)


@router.post("/tokens", status_code=201)
def create_token(service: TheService, caller: Admin, request: TokenRequest) -> NewToken:
    """The token is shown this once. From the first one on, every /v1 route needs a token."""
    with service.write() as session:
        row, secret = tokens.create(session, request.name, request.role, caller.name)
        log.info("%s created token %s", caller.name, row.id, extra={"token_name": row.name, "role": row.role})
        return NewToken(**dict(TokenView.of(row)), token=secret)


@router.get("/tokens")
def list_tokens(service: TheService, caller: Admin, window: Window) -> Page[TokenView]:
    with service.read() as session:
        return window.page(tokens.page(session, window.cursor, window.rows), lambda token: token.id, TokenView.of)


@router.post("/tokens/{id}/revoke")
def revoke_token(service: TheService, caller: Admin, id: RowId, withdraw: Withdraw = False) -> RevokedToken:
    """It stops working at once, and the boards that attached with it are cut off."""
    with service.read() as session:
        if session.get(Token, id) is None:
            raise NotFound(f"there is no token {id}")
    boards = revoking.revoke_token(service, id, caller.name)
    log.info("%s revoked token %s", caller.name, id)
    count = sum(revoking.withdraw(service, board) for board in boards) if withdraw else 0
    with service.read() as session:
        return RevokedToken(**dict(TokenView.of(session.get_one(Token, id))), trials_withdrawn=count)
