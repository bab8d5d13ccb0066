"""The replay's machinery, on recordings that are made here. The committed ones may be of an older generator."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.replay import across, priors, recording, report, runs, subjects, sweeps
from benchmarks.replay.__main__ import main
from benchmarks.replay.binaries import build_all
from benchmarks.replay.subjects import SUBJECTS
from tuner.backends import get_backend
from tuner.costmodel.ranker import Ranker
from tuner.search.random_search import draw_new
from tuner.space import Knob, Space
from tuner.trial import Rates

BACKEND = get_backend("cpu")
SPACE = Space(tuple(Knob(name, (1, 2, 4, 8, 16, 32), 4, "") for name in "abcd"), lambda schedule: None)


def made_up(name, isa="avx2"):
    """Each workload has its own best schedule, and the same features say how far from it another is."""
    rng = random.Random(name)
    ideal = SPACE.sample(rng)

    def features(schedule):
        return {f"misfit_{knob}": abs(math.log2(schedule[knob] / ideal[knob])) for knob in schedule}

    schedules = [SPACE.default, *draw_new(SPACE, [SPACE.default], 299, rng)]
    costs = {schedule: 1 + 0.05 * sum(features(schedule).values()) for schedule in schedules}
    times = {schedule: cost / costs[SPACE.default] for schedule, cost in costs.items()}
    visits = {schedule: [time * rng.gauss(1, 0.02) for _ in range(3)] for schedule, time in times.items()}
    return recording.Recording(name, isa, SUBJECTS[name].workload, SPACE, 1, 1e-3, features, times, visits)


@pytest.fixture(scope="module")
def recordings():
    return [made_up(name) for name in ("attention_long", "linear", "experts")]


def test_transfer_from_other_operators_beats_random_search(recordings, tmp_path):
    unseen = recordings[0]
    result = report.result_of(unseen, priors.held_out_models([unseen], recordings)[0], 2)
    assert all(np.all(np.diff(each) <= 0) for each in result.regrets.values())
    assert result.regrets["random"][:, -1].max() == 0
    chance = [runs.regrets(unseen, [trial.schedule for trial in run])[31] for run in runs.random_runs(unseen, 20)]
    assert result.at("transfer", 9) < np.median(chance)
    assert result.at("cold", 32) < np.median(chance)
    assert "`attention_long`" in "".join(report.lines_of([result]))
    report.plot([result], tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_a_prior_from_another_cpu_is_compared_with_none(recordings):
    others = [made_up(name, "neon") for name in ("vgemm", "moe")]
    rows = [line.split(" | ") for line in across.lines_of([*recordings[1:], *others], 1)][2:]
    first_round = {(row[0], row[1]): float(row[-3].strip("| %")) for row in rows}
    assert first_round["| neon", "avx2"] < first_round["| neon", "none"]


def test_a_prior_carries_its_grades_on_held_out_operators(recordings, tmp_path, monkeypatch):
    monkeypatch.setattr(priors, "PRIORS", tmp_path)
    priors.write_prior(recordings)
    grades = Ranker((tmp_path / "cpu.json.gz").read_bytes()).notes["held_out"]
    assert [grade["label"] for grade in grades] == [f"{each.name} on avx2" for each in recordings]
    assert all(grade["rank_correlation"] > 0.8 for grade in grades)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder in which four schedules of one workload were built, timed and recorded, each in two goes."""
    folder = tmp_path_factory.mktemp("work")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subjects, "UNIFORM", 2)
        patch.setattr(subjects, "NEAR_THE_DEFAULT", 2)
        patch.setattr(sweeps, "SWEEPS", (4, 4, 1))
        for step in (build_all, sweeps.time_all):
            assert not step(folder, 0, ["layer_norm"])
            assert step(folder, np.inf, ["layer_norm"])
        recording.write("layer_norm", folder, Rates(1e10, 1e10), folder / "isa")
        yield folder


def test_recording_stops_at_its_deadline_and_goes_on_later(work):
    made = recording.read("layer_norm", work / "isa")
    assert list(made.times) == SUBJECTS["layer_norm"].schedules()
    assert sorted(map(len, made.visits.values())) == [1, 2, 2, 3]


@pytest.fixture
def train_prior(work, monkeypatch):
    """The command, on that recording alone. No prior is written."""
    monkeypatch.setattr(recording, "RECORDINGS", work)
    monkeypatch.setattr("benchmarks.replay.__main__.SUBJECTS", ["layer_norm"])
    monkeypatch.setattr("benchmarks.replay.__main__.write_prior", lambda recordings: None)
    return lambda: CliRunner().invoke(main, ["prior"])


def test_a_recording_of_another_generator_is_used_with_a_warning(train_prior, monkeypatch):
    assert train_prior().output == ""
    then = BACKEND.generator_version
    monkeypatch.setattr(type(BACKEND), "generator_version", then + 1)
    done = train_prior()
    assert done.exit_code == 0
    assert f"have the times of generator {then}, and this is {then + 1}" in done.stderr


def test_a_recording_keeps_its_own_knobs_and_defaults(work, monkeypatch):
    space = recording.read("layer_norm", work / "isa").space
    knobs = (*(replace(knob, default=knob.choices[-1]) for knob in space.knobs), Knob("novel", (1, 2), 1, ""))
    monkeypatch.setattr(type(BACKEND), "space", lambda *_: replace(space, knobs=knobs))
    assert recording.read("layer_norm", work / "isa").space.knobs == space.knobs


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda space: {"knobs": space.knobs[1:]}, " is gone"),
        (lambda space: {"objection": lambda each: None if each == space.default else "no"}, "3 of its schedules"),
    ],
)
def test_a_recording_of_another_space_is_refused_with_the_difference(work, train_prior, monkeypatch, change, cause):
    space = recording.read("layer_norm", work / "isa").space
    monkeypatch.setattr(type(BACKEND), "space", lambda *_: replace(space, **change(space)))
    done = train_prior()
    assert done.exit_code == 1
    assert cause in done.stderr and "benchmarks.replay record" in done.stderr
