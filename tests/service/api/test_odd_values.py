"""Values that a schema allows and a database may not, put in each place of requests that are otherwise right."""

import json

import pytest
from stacks import fleet_only, one_stack

from ragtune.limits import MAX_BODY_BYTES

ODD = ["\0", "\ud800", 2**31, 2**64, -1, 1e308, float("nan"), None, [], {}]
JSON = {"Content-Type": "application/json"}


def spoilt(value):
    """Each copy of a JSON value that has one key or one part replaced."""
    yield from ODD
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], other, *value[index + 1 :]] for other in spoilt(item))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: other} for other in spoilt(item))
        yield from (value | {key: item} for key in ODD[:2] for item in list(value.values())[:1])


@pytest.mark.full
@fleet_only
def test_no_odd_value_fails_a_route(rig):
    http, board, failed = rig.http_with(rig.stack.token), rig.board(), []
    job = rig.tune(board, 1)

    def send(method, path, body=None):
        answer = http.request(method, path, content=json.dumps(body), headers=JSON | {"Connection": "close"})
        if answer.status_code >= 500:
            failed.append(ascii((path, body)))
        return answer

    def timing():
        rig.client.submit(rig.workload(), 0)
        rig.work(board, stages=1)
        return board.claim()

    held = timing()
    for action, body in (("reports", [REPORT]), ("refuse", {"reason": "why", "bad_input": False})):
        for other in spoilt(body):
            other = json.loads(json.dumps(other).replace('"TRIAL"', str(held.trials[-1].id)))
            if send("POST", f"{board.path}/rounds/{held.round_id}/attempts/{held.attempt}/{action}", other).is_success:
                [latest, *_] = http.get("/v1/jobs?limit=1").raise_for_status().json()["items"]
                for path in ("/v1/jobs/{}/trials", "/v1/dashboard/jobs/{}", "/v1/dashboard/jobs/{}/trials"):
                    send("GET", path.format(latest["id"]))
                send("POST", f"/v1/jobs/{latest['id']}/cancel")
                held = timing()

    change = {"device": "one", "threads": 1, "note": "why"}
    request = {"workload": rig.workload(), "budget": {"trials": 1, "seconds": 1}, "devices": ["one"], "seed": 1}
    bodies = {
        "/v1/jobs": request | {"fix": {"unroll": 1}, "threads": 1},
        "/v1/dashboard/preview": rig.workload(),
        f"/v1/workloads/{job.workload_hash}/pin": change | {"trial": job.trials()[0].id},
        f"/v1/workloads/{job.workload_hash}/rollback": change,
        "/v1/history/prune": {"older_than_days": 1, "dry_run": True},
        "/v1/boards": board.facts | {"name": "two", "hardware": "some", "builds_for": ["x86_64"]},
        "/v1/tokens": {"name": "one", "role": "reader"},
    }
    for path, body in bodies.items():
        for other in spoilt(body):
            send("POST", path, other)
    for path in ("/v1/devices", "/v1/jobs", "/v1/history", "/metrics", "/v1/costmodels"):
        send("GET", path)
    assert not failed, "\n".join(failed)


REPORT = {
    "trial_id": "TRIAL",
    "measurement": {
        "seconds": 1,
        "relative": 1,
        "noise": 0,
        "error": 0,
        "by_batch_size": {"1": 1},
        "phases": {"time": 1},
    },
    "findings": {"reference": "", "least_cosine": 1},
}


@one_stack
def test_the_real_limit_on_a_body_reaches_a_client_that_is_still_sending(rig):
    answer = rig.http.post("/v1/workloads", content=b" " * (MAX_BODY_BYTES + 1), headers=JSON)
    assert (answer.status_code, answer.json()["detail"]) == (413, "the body is larger than the limit of 64 MiB")
    chunks = (b" " * (1 << 20) for _ in range((MAX_BODY_BYTES >> 20) + 1))
    assert rig.http.post("/v1/history", content=chunks, headers=JSON).status_code == 413
