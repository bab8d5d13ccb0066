import functools
import math
import statistics
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from ragtune import InputError
from tuner.costmodel import Examples, beside_default
from tuner.costmodel.ranker import prior
from tuner.costmodel.training import train
from tuner.search import STRATEGIES, get_strategy
from tuner.search.evolution import favourite
from tuner.space import Knob, Schedule, Space
from tuner.trial import Failure, Measurement, Trial, fastest

SIZES = (1, 2, 4, 8, 16, 32, 64)
IDEAL = {"a": 4, "b": 32, "c": 2, "d": 16, "e": 64}
SPACE = Space(
    (*(Knob(name, SIZES, 8, "") for name in IDEAL), Knob("order", ("x", "y", "z"), "x", "")),
    lambda s: "too big" if s["a"] * s["b"] > 256 else None,
)


def features(schedule):
    return {"area": schedule["a"] * schedule["b"], "unbounded": math.inf}


def outcome(schedule):
    if schedule["order"] == "z":
        return Failure("crash", "")
    relative = 0.5 + sum(0.05 * abs(math.log2(schedule[name] / best)) for name, best in IDEAL.items())
    return Measurement(relative, relative)


def search(name, seed, trials, space=SPACE, ranker=None):
    history, strategy = [], functools.partial(get_strategy, name, features, seed, ranker=ranker)
    while proposals := strategy().propose(space, history, min(8, trials - len(history))):
        history += [Trial(each.schedule, outcome(each.schedule)) for each in proposals]
    return history


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_search_is_seeded_starts_at_the_default_and_repeats_nothing(name):
    history = search(name, 1, 24)
    schedules = [trial.schedule for trial in history]
    assert schedules[0] == SPACE.default
    assert len(set(schedules)) == 24
    assert all(schedule in SPACE for schedule in schedules)
    assert history == search(name, 1, 24) != search(name, 2, 24)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_small_space_is_used_up_and_the_search_ends(name):
    space = SPACE.fix({"a": 8, "c": 2, "d": 4, "e": 1})
    assert sorted(map(repr, (trial.schedule for trial in search(name, 0, 100, space)))) == sorted(map(repr, space))


@pytest.mark.parametrize("name", STRATEGIES)
def test_waiting_failed_and_foreign_trials_do_not_stop_a_search(name):
    tried = [trial.schedule for trial in search("random", 0, 16)]
    history = [Trial(each) for each in tried[:8]] + [Trial(each, Failure("timeout", "")) for each in tried[8:]]
    history.append(Trial(Schedule({"retired": 1}), Measurement(1.0, 0.1)))
    proposals = get_strategy(name, features).propose(SPACE, history, 8)
    assert len({each.schedule for each in proposals} - set(tried)) == 8


def test_the_model_finds_better_schedules_than_random_search():
    def best(name, seed):
        return min(t.outcome.relative for t in search(name, seed, 64) if isinstance(t.outcome, Measurement))

    model, chance = (statistics.mean(best(name, seed) for seed in range(5)) for name in STRATEGIES)
    assert model - 0.5 < (chance - 0.5) / 2


def test_proposals_carry_predictions_that_track_the_truth():
    history = search("random", 0, 120)
    rated = [each for each in get_strategy("model", features).propose(SPACE, history, 16) if each.predicted]
    assert len(rated) == 16
    assert all(each.schedule["order"] != "z" for each in rated)
    assert statistics.median(abs(each.predicted * outcome(each.schedule).relative - 1) for each in rated) < 0.15


def test_legal_hints_are_tried_right_after_the_default():
    hint = SPACE.default.changed(IDEAL)
    hints = [Schedule({"retired": 1}), hint]
    proposals = get_strategy("model", features, hints=hints).propose(SPACE, [], 2)
    assert [each.schedule for each in proposals] == [SPACE.default, hint]


def test_an_unknown_strategy_is_refused():
    with pytest.raises(InputError, match="model, random"):
        get_strategy("annealing", features)


def test_a_hint_from_another_space_keeps_the_knobs_that_apply():
    hint = Schedule({**IDEAL, "a": 3, "balance": "in_order"})
    assert get_strategy("model", features, hints=[hint]).propose(SPACE, [], 2)[1].schedule == SPACE.default.changed(
        {**IDEAL, "a": 8}
    )


def test_schedules_with_the_same_code_are_tried_once():
    space = replace(SPACE.fix({"a": 8, "c": 2, "e": 1}), code_key=lambda schedule: (schedule["b"], schedule["order"]))
    history = search("model", 0, 100, space)
    assert len(history) == len({space.code_key(trial.schedule) for trial in history}) == 6 * 3


def test_knobs_that_the_lengths_never_reach_cost_no_trials_and_keep_their_defaults():
    space = replace(SPACE, reached=lambda schedule, lengths: (schedule["c"], schedule["order"])).for_lengths({})
    history = search("model", 0, 100, space)
    assert len(history) == len({(trial.schedule["c"], trial.schedule["order"]) for trial in history}) == 7 * 3
    assert {trial.schedule[name] for trial in history for name in "abde"} == {8}


def test_with_leave_to_stop_a_search_ends_only_once_it_has_stopped_gaining():
    strategy, history = get_strategy("model", features, may_stop=True), []
    while len(history) < 200 and (proposals := strategy.propose(SPACE, history, 8)):
        history += [Trial(each.schedule, outcome(each.schedule)) for each in proposals]
    assert 32 <= len(history) < 200
    assert outcome(fastest(history, 1)[0]).relative <= 0.55
    assert len(get_strategy("model", features).propose(SPACE, history, 8)) == 8


def test_a_transferred_model_guides_the_first_round_and_is_overruled_by_trials():
    def described(schedule):
        return {name: schedule[name] for name in IDEAL}

    def taught(speed):
        tried = [trial.schedule for trial in search("random", 5, 300)]
        rows = [beside_default(described(each), described(SPACE.default)) for each in tried]
        return train([Examples("", "", rows, np.array([speed(each.changed({"order": "x"})) for each in tried]))])

    def best(ranker, trials):
        history, strategy = [], get_strategy("model", described, ranker=ranker)
        while len(history) < trials:
            history += [Trial(each.schedule, outcome(each.schedule)) for each in strategy.propose(SPACE, history, 8)]
        return outcome(fastest(history, 1)[0]).relative

    assert best(taught(lambda schedule: 1 / outcome(schedule).relative), 8) <= 0.55 < best(None, 8)
    assert best(taught(lambda schedule: outcome(schedule).relative), 64) < 0.66


def test_a_prior_that_knows_none_of_the_features_favours_the_default_and_does_not_hinder_a_search():
    assert favourite(SPACE, features, prior("cpu")).schedule == SPACE.default
    assert outcome(fastest(search("model", 0, 64, ranker=prior("cpu")), 1)[0]).relative <= 0.55


def test_the_api_and_the_command_line_start_without_scipys_optimiser():
    code = "import sys, service.app, service.cli; sys.exit('scipy.optimize' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
