"""What the pages are given."""

import itertools

import model_jobs as models
import pytest
from scipy import stats
from sqlalchemy import delete, update
from stacks import fleet_in_full

from db.models import Event, Job, Trial
from service.dashboard import jobs as job_routes

pytestmark = fleet_in_full


def get(rig, path, **query):
    return rig.http.get(f"/v1/dashboard/{path}", params=query).raise_for_status().json()


def test_a_thinned_chart_keeps_every_improvement(rig, monkeypatch):
    monkeypatch.setattr(job_routes, "_POINTS", 5)
    board = rig.board()
    timed, turns = board.relative, itertools.count()
    board.relative = lambda order: "crash" if next(turns) in (3, 9) else timed(order)
    job = rig.tune(board, 32)
    with rig.service.write() as session:
        session.execute(update(Trial).values(predicted=1.0 + Trial.id % 5))
    trials = [trial for trial in job.trials() if trial.status == "ok"]
    leaders = [one.number for at, one in enumerate(trials) if all(one.relative < old.relative for old in trials[:at])]

    task = get(rig, f"jobs/{job.id}")["task"]
    assert [point["number"] for point in task["leaders"]] == leaders
    assert task["timed"] == 30 and len(task["points"]) <= 5 + len(leaders)
    assert task["default_seconds"] == job.results[0].default_seconds
    expected = stats.spearmanr([one.predicted for one in trials], [-one.relative for one in trials]).statistic
    assert task["correlation"] == pytest.approx(expected)
    assert [(one["status"], one["count"], one["latest"][0]["detail"]) for one in task["failures"]] == [
        ("crash", 2, "as scripted")
    ]
    ranked = get(rig, f"jobs/{job.id}/trials", offset=2, limit=3)
    assert [one["relative"] for one in ranked["items"]] == sorted(one.relative for one in trials)[2:5]
    assert (ranked["total"], get(rig, f"jobs/{job.id}/trials", order="failed")["total"]) == (30, 2)


def test_search_takes_words_literally(rig):
    done = rig.tune(rig.board(), 2)
    attention = {"operator": {"kind": "attention", "heads": 2, "head_dim": 8}, "shapes": {"lengths": [4]}}
    waiting = rig.client.submit(attention, devices="50%_rack")
    searches = {"": [waiting, done], "ATTEN": [waiting], "linear 160": [done], "linear heads": [], "alpha": [done]}
    searches |= {done.id[:8]: [done], waiting.workload_hash: [waiting], "%": [waiting], "l_near": [], "' OR 1=1 --": []}
    for words, jobs in searches.items():
        assert [job["id"] for job in get(rig, "jobs", q=words)["items"]] == [job.id for job in jobs], words
    assert [job["id"] for job in get(rig, "jobs", state="queued")["items"]] == [waiting.id]
    assert get(rig, f"jobs/{waiting.id}") == {"device_classes": [], "device_class": None, "task": None, "model": None}
    assert [(one["hash"], one["jobs"], len(one["bests"])) for one in get(rig, "workloads", q="linear")["items"]] == [
        (done.workload_hash, 1, 1)
    ]


def test_a_comparison_marks_what_differs(rig):
    job = rig.tune(rig.board(), 8)
    default, *others = job.trials()
    other = next(trial for trial in others if trial.schedule["tile_rows"] != default.schedule["tile_rows"])
    found = get(rig, f"workloads/{job.workload_hash}/compare", a="default", b=other.id)
    assert [{knob["name"]: knob[side] for knob in found["knobs"]} for side in "ab"] == [
        default.schedule,
        other.schedule,
    ]
    differing = [line["text"] for line in found["b"]["nest"] if line["differs"]]
    assert any(f"# {other.schedule['tile_rows']} x " in line for line in differing)
    assert len(differing) < len(found["b"]["nest"])


def test_only_the_dashboard_s_own_files_are_served(rig):
    page = rig.http.get("/jobs/any")
    assert page.headers["Content-Security-Policy"].startswith("default-src 'self'")
    assert rig.http.get("/", headers={"If-None-Match": page.headers["ETag"]}).status_code == 304
    assert rig.http.get("/static/%2e%2e/pages.py").status_code == 404


def test_search_finds_models_boards_and_what_a_row_shows(rig):
    model = models.tune(rig, models.board(rig, "Büro 7"), models.upload(rig, "all-MiniLM"), 0)
    norm = {"operator": {"kind": "layer_norm", "features": 8, "eps": 1e-6}, "shapes": {"lengths": [4]}}
    waiting = rig.client.submit(norm, devices="Étage")
    row = f"layer norm {waiting.id[:8]} features 8 · eps 0.000001 queued"
    for words, job in {"minilm": model, "Büro": model, "succeeded": model, "Étage": waiting, row: waiting}.items():
        assert [one["id"] for one in get(rig, "jobs", q=words)["items"]] == [job.id], words
    for words in ("minilm", "model Büro", "model alpha-avx2"):
        found = get(rig, "workloads", q=words)["items"]
        assert [(one["hash"], one["model_name"]) for one in found] == [(model.workload_hash, "all-MiniLM")], words


def test_a_model_s_kernels_are_listed_only_on_request(rig):
    job = models.tune(rig, models.board(rig), models.upload(rig, layers=1), 0)
    own = {job.workload_hash, rig.client.store_workload(rig.workload()).hash}
    kernels = {kernel.workload_hash for kernel in job.kernels()[0].kernels}
    assert {one["hash"] for one in get(rig, "workloads")["items"]} == own
    assert {one["hash"] for one in get(rig, "workloads", kernels=True)["items"]} == own | kernels != own


def test_a_short_id_finds_its_job_unless_two_share_it(rig):
    job, other = rig.submit(devices="absent"), rig.submit(devices="absent")
    assert rig.client.job(job.id[:8]).id == job.id
    assert rig.http.get(f"/v1/jobs/{job.id[:7]}").status_code == 404
    with rig.service.write() as session:
        session.execute(delete(Event))
        session.execute(update(Job).where(Job.id == other.id).values(id=job.id[:8] + "z"))
    assert rig.http.post(f"/v1/jobs/{job.id[:8]}/cancel").status_code == 409
