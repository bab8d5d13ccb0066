import re
import threading
from dataclasses import replace

import httpx
import pytest
from sqlalchemy import select

import ragtune
from db.models import Token
from ragtune import network
from service.api import rates
from service.app import create_app
from service.embedded.server import serving
from wire import messages


def test_the_first_token_closes_every_route_for_good(rig):
    assert rig.http.get("/v1/whoami").json() == {"name": "local", "role": "admin", "open": True}
    secret = rig.token("user", "ada")
    assert rig.http_with(secret).get("/v1/whoami").json() == {"name": "ada", "role": "user", "open": False}
    with rig.service.read() as session:
        assert secret[3:] not in str(session.execute(select(Token.__table__)).all())
    rig.client.revoke_token(rig.client.tokens()[0].id)
    for http in (rig.http, rig.http_with(secret), rig.http_with("wrong")):
        answer = http.get("/v1/jobs")
        assert (answer.status_code, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert rig.http.get("/healthz").status_code == 200


def test_each_role_reaches_its_own_routes_and_no_others(rig):
    described = rig.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in described.items() for method in methods if path.startswith("/v1/")]
    callers = {role: rig.http_with(rig.token(role)) for role in ("device", "reader", "user")}

    def status_of(http, method, path):
        with http.stream(method, re.sub("{.*?}", "99", path)) as response:  # One of the answers has no end.
            return response.status_code

    def refused(http, status=403):
        return {route for route in routes if status_of(http, *route) == status}

    admins = {(method, path) for method, path in routes if "tokens" in path or (method == "post" and "devices" in path)}
    assert refused(rig.http, 401) == refused(callers["device"]) == set(routes)
    assert refused(callers["reader"]) >= admins | {route for route in routes if route[0] != "get"}
    assert refused(callers["user"]) >= admins
    for role in ("reader", "user"):
        assert callers[role].get("/v1/jobs").status_code == 200
        assert callers[role].post("/v1/boards", json={}).status_code == 403
    assert callers["user"].post("/v1/jobs", json={"workload": rig.workload()}).json()["submitted_by"] == "user"


def test_a_board_acts_only_for_itself_and_on_its_own_round(rig):
    one, other = rig.board(token=rig.token("device", "a")), rig.board("two", token=rig.token("device", "b"))
    rig.submit()
    rig.step()
    held = one.claim()
    assert other.http.post(f"{one.path}/claim").status_code == 403
    assert other.call(held, "reports").status_code == 409
    lease = f"rounds/{held.round_id}/attempts/{held.attempt}"
    assert other.http.post(f"{one.path}/{lease}/release", json=[]).status_code == 403
    assert one.http.get(f"{one.path}/{lease}/blobs/{'0' * 64}").status_code == 404
    assert one.call(held, "reports", json=[{"trial_id": 999}]).status_code == 422
    assert "belongs to another token" in other.http.post("/v1/boards", json=one.facts).json()["detail"]
    assert other.http.post("/v1/boards", json={**one.facts, "name_was_chosen": False}).json()["name"] == "one-b"


def test_two_users_do_not_share_idempotency_keys(rig):
    options = {"json": {"workload": rig.workload()}, "headers": {"Idempotency-Key": "k"}}
    users = [rig.http_with(rig.token("user", name)) for name in "aba"]
    first, second, again = (user.post("/v1/jobs", **options).json()["id"] for user in users)
    assert first == again != second


def test_a_service_that_listens_beyond_loopback_is_never_open_and_limits_rates(rig, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(rates, "monotonic", lambda: clock[0])
    rig.service.settings = replace(rig.service.settings, rate_limit=1)
    with network.listen() as listener, serving(create_app(rig.service, reap=False, exposed=True), listener):
        url = network.url_of(listener)
        assert httpx.get(f"{url}/v1/jobs", trust_env=False).status_code == 401
        eager, quiet = rig.token("reader"), rig.token("reader")

        def ask(token):
            headers = {"Authorization": f"Bearer {token}", "Host": "tuning.example"}
            return httpx.get(f"{url}/v1/jobs", headers=headers, trust_env=False)

        assert [ask(eager).status_code for _ in range(6)] == [200] * 5 + [429]
        assert (ask(eager).headers["Retry-After"], ask(quiet).status_code) == ("1", 200)
        threading.Timer(0.3, clock.__setitem__, (0, 2.0)).start()
        with ragtune.Client(url, eager) as patient:
            assert patient.devices() == []


def test_a_library_past_the_limit_is_refused(rig, monkeypatch):
    board = rig.board()
    rig.submit()
    rig.step()
    held = board.claim()
    monkeypatch.setattr(messages, "MAX_UPLOAD_BYTES", 10)
    assert "larger than the limit" in board.call(held, "reports", json=[board.report_on(held, held.trials[0])]).text


@pytest.mark.parametrize(
    "fields", [{"name": "", "role": "user"}, {"name": "a\0", "role": "user"}, {"name": "a", "role": "root"}]
)
def test_a_bad_token_request_makes_none(rig, fields):
    assert rig.http.post("/v1/tokens", json=fields).status_code == 422
    assert rig.client.tokens() == []
