import pytest
from sqlalchemy import update
from stacks import fleet_in_full

from db.models import Best, Trial
from ragtune.runtime.bundle import read_bundle

pytestmark = fleet_in_full


class Served:
    """A workload that has been tuned once."""

    def __init__(self, rig):
        self.rig, self.board = rig, rig.board()
        self.job = rig.tune(self.board, 8)
        self.path = f"/v1/workloads/{self.job.workload_hash}"
        self.first = self.schedule()
        self.others = [trial for trial in self.job.trials() if trial.schedule != self.first]

    def schedule(self):
        return self.rig.client.best(self.job.workload_hash).schedule

    def change(self, verb, status=200, http=None, **body):
        response = (http or self.rig.http).post(f"{self.path}/{verb}", json=body)
        assert response.status_code == status, response.text
        return response.json()

    def record(self):
        return [(row["reason"], row["actor"]) for row in self.rig.http.get(f"{self.path}/bests").json()["items"]][::-1]

    def find_a_faster_one(self):
        known = [trial.schedule for trial in self.job.trials()]
        self.board.relative = lambda order: 0.9 if order.schedule in known else 0.1
        return self.rig.tune(self.board, 4, seed=1)


@pytest.fixture
def served(rig):
    return Served(rig)


def test_promoting_serves_the_trial_s_own_binary(served):
    trial = served.others[1]
    for _ in range(2):
        assert served.change("promote", trial=trial.id, note="steadier")["note"] == "steadier"
    assert served.schedule() == trial.schedule
    assert (
        read_bundle(served.rig.http.get(f"{served.path}/bundle").content).manifest.libraries[0].schedule
        == trial.schedule
    )
    assert served.record() == [("final", None), ("promote", "local")]


def test_a_pin_holds_against_jobs_and_people_until_it_is_lifted(served):
    served.rig.http.post(f"{served.path}/pin").raise_for_status()
    job = served.find_a_faster_one()
    assert job.results[0].speedup == pytest.approx(10)
    best = served.rig.client.best(job.workload_hash)
    assert (best.schedule, best.pinned) == (served.first, True)
    assert "unpin it first" in served.change("promote", 409, job=job.id)["detail"]
    assert "unpin it first" in served.change("rollback", 409)["detail"]

    served.change("unpin")
    assert served.schedule() == served.first
    served.change("promote", job=job.id)
    assert served.schedule() == job.results[0].schedule
    assert [reason for reason, _ in served.record()] == ["final", "pin", "unpin", "promote"]


def test_each_rollback_goes_further_back(served):
    second, third, fourth = served.others[:3]
    for verb, body in [("promote", {"trial": second.id}), ("pin", {"trial": third.id}), ("unpin", {})]:
        served.change(verb, **body)
    assert served.change("rollback")["schedule"] == second.schedule
    served.change("promote", trial=fourth.id)
    assert [served.change("rollback")["schedule"] for _ in range(2)] == [second.schedule, served.first]
    assert "no other schedule" in served.change("rollback", 409)["detail"]


def test_a_rollback_with_a_pin_outlasts_the_next_job(served):
    served.find_a_faster_one()
    assert served.schedule() != served.first
    served.change("rollback", pin=True)
    served.rig.tune(served.board, 2, seed=2)
    assert served.schedule() == served.first


def test_withdrawn_results_hold_no_pin_and_cannot_return(served):
    trial = served.others[0]
    served.change("pin", trial=trial.id)
    with served.rig.service.write() as session:
        session.execute(update(Trial).where(Trial.id == trial.id).values(withdrawn=True))
        session.execute(update(Best).where(Best.trial_id == trial.id).values(withdrawn=True))
    assert served.schedule() == served.first
    assert "withdrawn" in served.change("promote", 409, trial=trial.id)["detail"]
    job = served.find_a_faster_one()
    assert served.schedule() == job.results[0].schedule
    assert served.change("rollback")["schedule"] == served.first


def test_what_cannot_be_served_is_refused_with_the_cause(served):
    rig = served.rig
    foreign = rig.tune(served.board, 2, lengths=[7]).trials()[0]
    assert "no trial" in served.change("promote", 404, trial=foreign.id)["detail"]
    assert "name the trial or the job" in served.change("promote", 422)["detail"]
    served.board.relative = lambda order: "crash"
    crashed = rig.tune(served.board, 2, seed=5).trials()[0]
    assert "failed with crash" in served.change("pin", 409, trial=crashed.id)["detail"]

    rig.tune(rig.board("two", "beta"), 2, devices="two")
    assert "device alpha-avx2, threads 1; device beta-avx2" in served.change("pin", 422)["detail"]
    assert served.change("pin", device="two")["device_class"] == "beta-avx2"
    served.change("pin", 404, device="two", threads=3)


def test_the_record_names_the_token_and_a_reader_changes_nothing(served):
    rig = served.rig
    user, reader = rig.http_with(rig.token("user", "release team")), rig.http_with(rig.token("reader"))
    served.change("pin", 403, reader)
    served.change("pin", 200, user)
    assert reader.get(f"{served.path}/bests").json()["items"][0]["actor"] == "release team"
    assert [
        user.post("/v1/history/prune", json={"older_than_days": 0}).status_code,
        user.post("/v1/history").status_code,
    ] == [403] * 2


def test_a_change_that_names_what_it_acts_on_is_refused_once_that_has_changed(rig):
    job = rig.tune(rig.board(), 12)
    first, second, third = job.trials()[1:4]

    def act(verb, expected, **more):
        return rig.http.post(
            f"/v1/workloads/{job.workload_hash[:8]}/{verb}", json={"expected_change": expected, **more}
        )

    seen = rig.client.best(job.workload_hash).change_id
    assert act("promote", 0, trial=first.id).status_code == 409
    latest = act("promote", act("promote", seen, trial=first.id).json()["id"], trial=second.id).json()["id"]
    for verb, more in [
        ("pin", {}),
        ("unpin", {}),
        ("rollback", {}),
        ("promote", {"job": job.id[:8]}),
        ("pin", {"trial": third.id}),
    ]:
        refusal = act(verb, seen, **more)
        assert refusal.status_code == 409 and f"trial {second.id} is served now" in refusal.json()["detail"]
    assert [act("rollback", latest).status_code for _ in range(2)] == [200, 409]
    assert rig.client.best(job.workload_hash).trial_id == first.id
