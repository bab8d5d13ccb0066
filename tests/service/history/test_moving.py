import csv
import gzip
import io
import json
import re
from pathlib import Path

import pytest
from sqlalchemy import update
from stacks import fleet_in_full

from db.models import Device, Trial

pytestmark = fleet_in_full
VERSION_1 = Path(__file__).with_name("version_1.jsonl")


def export(rig, **query):
    return rig.http.get("/v1/history", params=query).raise_for_status().text


def send(rig, data):
    return rig.http.post("/v1/history", content=data, headers={"Content-Type": "application/x-ndjson"})


def added(rig, data):
    response = send(rig, data)
    assert response.status_code == 200, response.text
    return {name: count for name, count in response.json().items() if count}


def without(fields, *names):
    return {name: value for name, value in fields.items() if name not in names}


def test_a_laptop_s_results_move_whole_and_only_once(rig, laptop):
    rig.tune(rig.board("rack", "beta"), 3, lengths=[9])
    board = laptop.board("laptop")
    job = laptop.tune(board, 10)
    path = f"/v1/workloads/{job.workload_hash}"
    laptop.http.post(f"{path}/pin", json={"trial": job.trials()[3].id, "note": "audited"}).raise_for_status()
    laptop.submit(lengths=[1, 2])
    data = export(laptop)

    assert without(added(rig, data), "trials", "binaries") == {"workloads": 1, "devices": 1, "jobs": 1, "bests": 2}
    assert added(rig, data) == added(rig, gzip.compress(data.encode() * 2)) == added(laptop, data) == {}
    moved = rig.client.job(job.id)
    assert moved == job and list(moved.events())[-1].data.state == "succeeded"
    assert [without(trial, "id") for trial in moved.trials()] == [without(trial, "id") for trial in job.trials()]
    assert rig.http.get(f"{path}/bundle").content == laptop.http.get(f"{path}/bundle").content
    ours, theirs = (one.http.get(f"{path}/bests").json()["items"] for one in (rig, laptop))
    assert [without(row, "id", "trial_id") for row in ours] == [without(row, "id", "trial_id") for row in theirs]

    later = rig.tune(rig.board("twin"), 10, devices="twin")
    assert later.state == "succeeded"
    assert not [trial for trial in later.trials() if trial.schedule in [old.schedule for old in job.trials()]]


def test_a_later_export_brings_only_what_is_new(rig, laptop):
    job = laptop.tune(laptop.board(), 10)
    added(rig, export(laptop))
    slowest = max(job.trials()[1:], key=lambda trial: trial.seconds)
    laptop.http.post(f"/v1/workloads/{job.workload_hash}/promote", json={"trial": slowest.id}).raise_for_status()
    assert added(rig, export(laptop)) == {"binaries": 1, "bests": 1}
    assert rig.client.best(job.workload_hash).schedule == slowest.schedule


@pytest.mark.parametrize(
    ("relative", "timing", "pinned", "displaces"),
    [
        (0.2, "measured", False, True),
        (0.9, "measured", False, False),
        (0.2, "simulated", False, False),
        (0.2, "measured", True, False),
    ],
    ids=["faster", "slower", "simulated", "pinned"],
)
def test_an_import_displaces_only_an_unpinned_and_slower_best(rig, laptop, relative, timing, pinned, displaces):
    here, there = rig.board(), laptop.board()
    here.relative, there.relative = (lambda order: 0.5), (lambda order: relative)
    ours, theirs = rig.tune(here, 3), laptop.tune(there, 3, seed=1)
    with laptop.service.write() as session:
        session.execute(update(Device).values(timing=timing))
    path = f"/v1/workloads/{ours.workload_hash}"
    if pinned:
        rig.http.post(f"{path}/pin").raise_for_status()
    added(rig, export(laptop))
    assert rig.client.best(ours.workload_hash).job_id == (theirs if displaces else ours).id
    assert rig.client.job(theirs.id).results[0].timing == timing
    if displaces:
        rig.http.post(f"{path}/rollback").raise_for_status()
    assert added(rig, export(laptop)) == {}


def test_the_first_format_opens_however_it_was_saved(rig):
    text = VERSION_1.read_text()
    assert added(rig, text.replace("\n", "\r\n\r\n").encode("utf-16"))["jobs"] == 1
    (job,) = rig.client.jobs()
    best = rig.client.best(job.workload_hash)
    assert (best.pinned, best.schedule, len(job.trials())) == (True, job.results[0].schedule, 3)
    assert added(rig, re.sub(r'(":\d+)([,}])', r"\1.0\2", text)) == {}
    indented = json.dumps([json.loads(line) for line in text.splitlines()], indent=2)
    assert added(rig, f"# from the laptop\n{indented}".encode("utf-8-sig")) == {}


def test_a_faulty_file_is_refused_by_line_and_adds_nothing(rig):
    text = VERSION_1.read_text()
    lines = text.splitlines(keepends=True)
    faults = {
        "is empty": "",
        "line 1: this is not the header": "".join(lines[1:]),
        "line 1: the format's version is 5": text.replace('"version":1', '"version":5', 1),
        "is cut off": "".join(lines[:-1]),
        f"line {len(lines) - 1}: this is damaged": "".join(lines[:-1])[:-20],
        "records, and": "".join([*lines[:-2], lines[-1]]),
        "line 2: the workload does not match its hash": text.replace('"in_features":96', '"in_features":97', 1),
        "does not match its digest": text.replace('"base64":"U', '"base64":"V', 1),
        "finite": re.sub(r'"seconds":[\d.]+', '"seconds":NaN', text, count=1),
        "unknown field": text.replace('"type":"best"', '"type":"best","colour":1'),
        "no earlier line holds the device": "".join(line for line in lines if '"type":"device"' not in line),
        "must match|should match": text.replace('"pinned":true', '"pinned":true,"note":"\\u0000"'),
    }
    for message, data in faults.items():
        response = send(rig, data)
        assert response.status_code == 422 and re.search(message, response.json()["detail"]), (message, response.text)
    assert (list(rig.client.jobs()), rig.client.devices()) == ([], [])


def test_names_stay_text_in_csv_and_json_is_finite(rig):
    job = rig.tune(rig.board('=cmd("x");@a'), 4)
    rig.tune(rig.board("other"), 2, lengths=[3], devices="other")
    with rig.service.write() as session:
        session.execute(update(Trial).values(predicted=float("inf"), detail=" -2+3\n<script>,é"))
    rows = list(csv.DictReader(io.StringIO(export(rig, format="csv", job=job.id), newline="")))
    assert {(row["device"], row["detail"], row["predicted_speedup"]) for row in rows} == {
        ('\'=cmd("x");@a', "' -2+3\n<script>,é", "")
    }
    assert [float(row["seconds"]) for row in rows] == [trial.seconds for trial in job.trials()]
    assert {name: rows[1][f"knob.{name}"] for name in job.trials()[1].schedule} == {
        name: str(value).lower() for name, value in job.trials()[1].schedule.items()
    }
    pages = [rig.http.get(f"/v1/dashboard/jobs/{job.id}{part}").raise_for_status().text for part in ("", "/trials")]
    for text in (*export(rig).splitlines(), *pages):
        json.loads(text, parse_constant=pytest.fail)


def test_each_row_of_a_csv_has_its_job_s_labels(rig):
    board, labels = rig.board(), {"@team": 'a "b",\nc', "é": ""}
    jobs = [rig.tune(board, 2, labels=labels), rig.tune(board, 2, lengths=[3])]
    rows = csv.DictReader(io.StringIO(export(rig, format="csv"), newline=""))
    found = {row["job_id"]: row["labels"] and json.loads(row["labels"]) for row in rows}
    assert found == {jobs[0].id: labels, jobs[1].id: ""}


def test_an_import_says_what_it_skipped(rig, laptop):
    job = laptop.tune(laptop.board(), 10)
    path = f"/v1/workloads/{job.workload_hash}"
    trials = added(rig, export(laptop))["trials"]
    pruned = rig.http.post("/v1/history/prune", json={"older_than_days": 0}).json()["trials"]
    assert added(rig, export(laptop)) == {"skipped_trials": pruned} and 0 < pruned < trials

    for verb in ("pin", "unpin"):
        rig.http.post(f"{path}/{verb}").raise_for_status()
    laptop.http.post(f"{path}/pin").raise_for_status()
    assert added(rig, export(laptop)) == {"skipped_trials": pruned, "skipped_changes": 1}
    rig.http.post(f"{path}/pin").raise_for_status()
    assert added(rig, export(laptop)) == {"skipped_trials": pruned}
