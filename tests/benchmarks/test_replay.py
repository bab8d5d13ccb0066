"""The committed recordings and prior. Replays read no clock, so these give the same answer on any machine."""

import functools

import numpy as np
import pytest

from benchmarks.replay import contest, recording, standings, subjects, sweeps
from benchmarks.replay.binaries import build_all
from benchmarks.replay.subjects import SUBJECTS
from tuner.backends import get_backend
from tuner.costmodel.ranker import prior
from tuner.costmodel.training import train
from tuner.trial import Rates

read = functools.cache(recording.read)
AGAIN = "run `python -m benchmarks.replay record`"


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_recording_is_of_this_space(name):
    recorded, backend = read(name), get_backend("cpu")
    space = backend.space(recorded.workload.operator, recorded.target, recorded.threads)
    assert recorded.workload == SUBJECTS[name].workload, AGAIN
    assert next(iter(recorded.times)) == space.default, AGAIN
    assert sum(schedule in space for schedule in recorded.times) >= 500, AGAIN


def test_the_prior_is_of_the_recordings_and_these_features():
    assert {read(name).generator_version for name in SUBJECTS} == {prior("cpu").notes["generator_version"]}
    names = {name for each in map(read, SUBJECTS) for name in each.features(next(iter(each.times)))}
    assert {*names, *(f"change.{name}" for name in names)} == set(prior("cpu").names), "train the prior again"


def test_transfer_from_other_operators_beats_random_search(tmp_path):
    unseen = read("attention_long")
    ranker = train([read(name).examples() for name in ("window_bfloat16", "linear", "late_interaction")])
    standing = standings.standing_of(unseen, ranker, 2)
    assert all(np.all(np.diff(each) <= 0) for each in standing.regrets.values())
    assert standing.regrets["random"][:, -1].max() == 0
    chance = [contest.regrets(unseen, [trial.schedule for trial in run])[31] for run in contest.random_runs(unseen, 20)]
    assert standing.at("transfer", 32) < np.median(chance)
    assert "`attention_long`" in "".join(standings.lines_of([standing]))
    standings.plot([standing], tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_recording_stops_at_its_deadline_and_goes_on_later(tmp_path, monkeypatch):
    for name in set(SUBJECTS) - {"layer_norm"}:
        monkeypatch.delitem(SUBJECTS, name)
    monkeypatch.setattr(subjects, "UNIFORM", 2)
    monkeypatch.setattr(subjects, "NEAR_THE_DEFAULT", 2)
    monkeypatch.setattr(sweeps, "SWEEPS", (4, 4, 1))
    assert not build_all(tmp_path, 0)
    assert build_all(tmp_path, np.inf)
    assert not sweeps.time_all(tmp_path, 0, ["layer_norm"])
    assert sweeps.time_all(tmp_path, np.inf, ["layer_norm"])
    recording.write("layer_norm", tmp_path, Rates(1e10, 1e10), tmp_path)
    made = recording.read("layer_norm", tmp_path)
    assert list(made.times) == SUBJECTS["layer_norm"].schedules()
    assert sorted(map(len, made.visits.values())) == [1, 2, 2, 3]
