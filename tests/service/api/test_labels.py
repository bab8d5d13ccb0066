import json

import pytest
from sqlalchemy import select, text
from stacks import one_stack

import ragtune
from db import jobs
from db.models import Job
from ragtune import rest
from ragtune.limits import MAX_LABEL_KEY, MAX_LABEL_VALUE, MAX_LABELS

ODD = {"query": "a=b&c=%41_ +", "größe 検索": "'; DROP TABLE jobs; -- 🙂", "empty": "", "lines": "one\n\ndata: two"}


def ids(found):
    return [job["id"] for job in found]


def test_jobs_are_found_by_all_of_their_labels_a_page_at_a_time(rig):
    teams = ["search", "ads", "search", "Search", "search", "%"]
    made = [rig.submit(labels={"team": team, "run": str(at % 4)}) for at, team in enumerate(teams)]
    odd, plain = rig.submit(labels=ODD), rig.submit()
    assert (odd.labels, odd.refresh().labels, odd.cancel().labels, plain.labels) == (ODD, ODD, ODD, {})
    assert {job.workload_hash for job in (*made, odd)} == {plain.workload_hash}
    for key, value in ODD.items():
        assert [(job.id, job.labels) for job in rig.client.jobs(labels={key: value})] == [(odd.id, ODD)]
    assert ids(rig.client.jobs(labels={"team": "search", "run": "0"})) == [made[4].id, made[0].id]
    assert ids(rig.client.jobs(labels={"team": "%"})) == [made[5].id]
    assert ids(rig.client.jobs("queued", labels=ODD)) == ids(rig.client.jobs(labels={"team": ""})) == []
    assert rig.http.get("/v1/jobs?label=team=ads&label=team=search").json()["items"] == []
    first = rig.http.get("/v1/jobs?label=team=search&limit=2").json()
    second = rig.http.get(f"/v1/jobs?label=team=search&limit=2&cursor={first['next']}").json()
    assert (ids(first["items"] + second["items"]), second["next"]) == ([made[4].id, made[2].id, made[0].id], None)
    assert ids(rig.http.get("/v1/dashboard/jobs?q=team=ads").json()["items"]) == [made[1].id]

    assert (
        rig.submit(labels=ODD, idempotency_key="k").id
        == rig.submit(labels=dict(reversed(ODD.items())), idempotency_key="k").id
    )
    with pytest.raises(ragtune.RequestError, match="another request"):
        rig.submit(labels={"team": "ads"}, idempotency_key="k")

    def wide(count, start):
        """Four bytes each, which do not compress."""
        return "".join(chr(0x10000 + (start + at) ** 3 % 0xFFFFD) for at in range(count))

    largest = {wide(MAX_LABEL_KEY, at): wide(MAX_LABEL_VALUE, 1000 + at) for at in range(MAX_LABELS)}
    assert rig.submit(labels=largest).refresh().labels == largest


@one_stack
def test_bad_labels_are_refused_by_name_and_store_nothing(rig):
    faults = [
        (["a=b"], "a map of text to text"),
        ({"run": 7}, "the label 'run' must have text as its value, not 7"),
        ({"run": None}, "the label 'run' must have text"),
        ({"": "x"}, "not empty"),
        ({"a=b": "x"}, "no ="),
        ({"a\n": "x"}, "control character"),
        ({"a": "\0"}, "NUL"),
        ({"a": "\ud800"}, "not valid Unicode"),
        ({"k" * (MAX_LABEL_KEY + 1): ""}, f"the limit is {MAX_LABEL_KEY}"),
        ({"k": "v" * (MAX_LABEL_VALUE + 1)}, f"the limit is {MAX_LABEL_VALUE}"),
        ({str(at): "" for at in range(MAX_LABELS + 1)}, f"the limit is {MAX_LABELS}"),
    ]
    for labels, words in faults:
        answer = rig.http.post("/v1/jobs", **rest.json_body({"workload": rig.workload(), "labels": labels}))
        assert answer.status_code == 422 and answer.json()["detail"].startswith("labels: ") and words in answer.text
        for call in (rig.submit, rig.client.jobs, rig.client.workloads, rig.client.events):
            with pytest.raises(ragtune.InputError, match=words):
                call(labels=labels)
    for path in ("jobs", "workloads", "events"):
        for label, words in (("team", "KEY=VALUE"), ("=x", "not empty"), ("a=%00", "NUL")):
            answer = rig.http.get(f"/v1/{path}?label={label}")
            assert answer.status_code == 422 and words in answer.text
    assert list(rig.client.jobs()) == []


@one_stack
def test_the_filter_scans_no_table(rig):
    query = select(Job.id).where(*jobs.having_labels([("team", "search")])).order_by(Job.number.desc()).limit(100)
    with rig.service.read() as session:
        sql = query.compile(session.get_bind(), compile_kwargs={"literal_binds": True})
        plan = " ".join(row.detail for row in session.execute(text(f"EXPLAIN QUERY PLAN {sql}")))
    assert "ix_labels_key_value_job_number" in plan and "SCAN" not in plan


def test_labels_outlive_a_prune_and_move_in_the_oldest_format_that_holds_them(rig, laptop):
    board = laptop.board()
    plain, labelled = laptop.tune(board, 2), laptop.tune(board, 2, lengths=[9], labels=ODD)
    assert laptop.client.prune(0).trials > 0
    old, new = laptop.client.history(job=plain), laptop.client.history()
    assert [json.loads(export.splitlines()[0])["version"] for export in (old, new)] == [1, 4]
    assert b"labels" not in old
    with pytest.raises(ragtune.RequestError, match="labels: a label's key"):
        rig.client.import_history(new.replace(b'"empty"', b'"a=b"'))
    assert [rig.client.import_history(export).jobs for export in (old, new, new)] == [1, 1, 0]
    assert [(job.id, job.labels) for job in rig.client.jobs()] == [(labelled.id, ODD), (plain.id, {})]
    arrived = next(rig.client.events(0, labels=ODD)).data
    assert (arrived.job_id, arrived.state) == (labelled.id, "succeeded")


@one_stack
@pytest.mark.full
def test_the_command_line_gives_and_finds_labels(rig, cli, until):
    server = ("--server", rig.stack.url)
    rig.submit(labels={"team": "ads", "note": "two\nlines \x1b[2J"}).cancel()
    file = cli.write("workload.json", rig.workload())
    tuning = cli.start("tune", file, "--trials", 1, "--label", "team=search", "--label", "q=a=é%", "--json", *server)
    until(lambda: list(rig.client.jobs("queued")))
    rig.work(rig.board())
    job = json.loads(cli.finish(tuning).stdout)
    assert job["labels"] == {"team": "search", "q": "a=é%"}
    assert ids(cli.json("jobs", "--label", "q=a=é%", *server)) == [job["id"]]
    _, newer, older = cli.run("jobs", *server).stdout.splitlines()
    assert newer.endswith("q=a=é% team=search") and older.endswith(r"'note=two\nlines \x1b[2J' team=ads")
    assert "two values" in cli.run("jobs", "--label", "a=1", "--label", "a=2", status=2).stderr
    assert "KEY=VALUE" in cli.run("model", "absent", "--label", "team", status=2).stderr
