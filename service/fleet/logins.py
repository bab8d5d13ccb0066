"""A Redis login for each board, which can take messages from its class's queue and do nothing else.

Redis forgets such logins when it restarts. They are derived from the service's own Redis password and the board's
row, so any API process can make them again, and none is stored.
"""

from __future__ import annotations

import hmac
import logging
from dataclasses import dataclass
from urllib.parse import urlsplit

from sqlalchemy import select

from db.models import Device, Token
from service.context import Service
from wire import broker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Login:
    user: str
    password: str
    queue: str


def grant(service: Service, device: Device) -> str:
    """The broker's URL for this board."""
    if not broker.is_redis(service.broker_url):
        return service.broker_url
    from redis import RedisError

    with service.read() as session:
        token = session.get(Token, device.token_id) if device.token_id else None
        login = _login(service, device.id, device.device_class, token.digest if token else None)
    try:
        _create(service, login)
    except RedisError as error:
        log.warning("could not make the Redis login of %s, so the reaper will: %s", device.name, error)
    public = urlsplit(service.settings.board_broker_url or service.broker_url)
    return f"{public.scheme}://{login.user}:{login.password}@{public.netloc.rpartition('@')[2]}/{_database(service)}"


def reconcile(service: Service) -> None:
    """Make the logins that are missing, and delete those of revoked boards, which closes their connections."""
    if not broker.is_redis(service.broker_url):
        return
    from redis import RedisError

    query = select(Device.id, Device.device_class, Token.digest, Device.state)
    query = query.outerjoin(Token, Token.id == Device.token_id)
    query = query.where(Device.hold.is_distinct_from("revoked"), Token.revoked_at.is_(None))
    try:
        # Redis is read first: a login that it has by then belongs to a row that is already committed.
        present = {user for user in service.redis.acl_users() if user.startswith(_prefix(service))}
        with service.read() as session:
            boards = {_login(service, key, name, digest): state for key, name, digest, state in session.execute(query)}
        for login, state in boards.items():
            if login.user not in present and state == "online":
                _create(service, login)
        if stale := present - {login.user for login in boards}:
            service.redis.acl_deluser(*stale)
    except RedisError as error:
        log.warning("could not keep the boards' Redis logins: %s", error)


def _database(service: Service) -> str:
    return urlsplit(service.broker_url).path.strip("/") or "0"


def _prefix(service: Service) -> str:
    return f"ragtune-board-{_database(service)}-"


def _login(service: Service, device_id: int, device_class: str, token_digest: str | None) -> _Login:
    key = (urlsplit(service.broker_url).password or "").encode()
    secret = hmac.digest(key, f"{device_id}/{device_class}/{token_digest}".encode(), "sha256").hex()
    return _Login(f"{_prefix(service)}{device_id}-{secret[:8]}", secret[8:], broker.board_queue(device_class))


def _create(service: Service, login: _Login) -> None:
    keys = broker.key_prefix(login.queue)
    rules = ["reset", "on", f">{login.password}", "resetchannels", f"~{keys}*", "-@all"]
    rules += ["+ping", "+select", "+brpop", "+llen", "+multi", "+exec", f"(+sadd ~{keys}_kombu.binding*)"]
    service.redis.execute_command("ACL SETUSER", login.user, *rules)
