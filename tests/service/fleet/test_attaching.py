import pytest
import redis
from stacks import fleet_only

from ragtune.version import VERSION
from service.fleet import logins
from wire import broker


def test_another_release_is_told_what_to_install_whatever_its_fields(rig):
    answer = rig.http.post("/v1/boards", json={"version": "9.0", "unheard_of": 1})
    assert (answer.status_code, f"install ragtune {VERSION} on it" in answer.json()["detail"]) == (422, True)


def test_a_board_on_another_machine_needs_redis(rig):
    answer = rig.http.post("/v1/boards", json={**rig.board().facts, "host": "elsewhere"})
    assert answer.is_success if broker.is_redis(rig.service.broker_url) else "needs Redis" in answer.json()["detail"]


@fleet_only
def test_a_login_takes_from_its_own_queue_and_does_nothing_else(rig, redis_server):
    url = rig.board().welcome["broker_url"]
    assert redis_server.password not in url
    rig.service.flush()
    own, *others = (
        broker.key_prefix(queue) + queue for queue in ("boards-alpha-avx2", "boards-alpha-avx2-b", "search")
    )
    with redis.Redis.from_url(url) as board:
        assert broker.WORK_TASK.encode() in board.brpop(own, 5)[1]
        commands = [
            ("LPUSH", own, "x"),
            ("DEL", own),
            ("KEYS", "*"),
            ("FLUSHALL",),
            ("ACL", "LIST"),
            ("PUBLISH", "a", "b"),
        ]
        for command in [*commands, *(("BRPOP", key, 1) for key in others), ("SADD", own, "x")]:
            with pytest.raises(redis.exceptions.NoPermissionError):
                board.execute_command(*command)


@fleet_only
def test_a_login_outlives_redis_forgetting_it_but_not_its_token(rig):
    url = rig.board(token=rig.token("device")).welcome["broker_url"]
    rig.service.redis.acl_deluser(*set(rig.service.redis.acl_users()) - {"default"})
    logins.reconcile(rig.service)
    with redis.Redis.from_url(url) as board:
        assert board.ping()
        rig.client.revoke_device("one")
        logins.reconcile(rig.service)
        with pytest.raises(redis.ConnectionError):
            board.ping()
