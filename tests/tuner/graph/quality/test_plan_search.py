"""The search for a plan, on layers whose times and losses are known."""

import itertools

import numpy as np
import pytest

from tuner.graph.quality.fidelity import Fidelity
from tuner.graph.quality.menu import Arithmetic, Layer, Menu, ModelPlan, Structure
from tuner.graph.quality.search import search_plan

EXACT, HALF = Arithmetic(), Arithmetic(precision="bfloat16")
BYTE, OTHER_BYTE = (Arithmetic(precision="int8", smoothing=strength) for strength in (50, 0))
PLAIN, FUSED, NARROW = Structure(), Structure(fusion="norm_after"), Structure(storage="bfloat16")


class KnownLayers:
    """`surprise` is how much more loss other texts show than the few that each layer is tried on."""

    def __init__(self, seed, layers=6, surprise=1.0, held_out_surprise=1.0, narrow_loss=0.0, floor=0.0):
        rng, choices = np.random.default_rng(seed), (EXACT, HALF, BYTE, OTHER_BYTE)
        self.menu = Menu(
            layers=tuple(Layer(name=f"layer {at}", choices=choices) for at in range(layers)),
            structures=(PLAIN, FUSED, NARROW),
            uses=(),
        )
        self.times, self.harm, self.confirmed = {}, {}, []
        for at, (time, harm) in enumerate(zip(rng.uniform(1, 4, layers), rng.lognormal(-7.5, 1, layers), strict=True)):
            for choice, slowness, share in zip(choices, (1, 0.55, 0.3, 0.3), (0, 0.004, 1, 1.5), strict=True):
                self.times[at, choice], self.harm[at, choice] = time * slowness, harm * share
        self.surprise, self.held_out_surprise, self.narrow_loss, self.floor = (
            surprise,
            held_out_surprise,
            narrow_loss,
            floor,
        )

    def seconds_by_choice(self):
        return self.times

    def damages(self, choices):
        return {choice: self.harm[choice] for choice in choices}

    def damage(self, plan):
        return sum(map(self.harm.get, enumerate(plan.layers))) + self.narrow_loss * (plan.structure == NARROW)

    def losses(self, plan):
        return np.full(50, self.damage(plan) * self.surprise + self.floor)

    def seconds(self, plans):
        slowness = {PLAIN: 1, FUSED: 0.95, NARROW: 0.9}
        return [sum(map(self.times.get, enumerate(plan.layers))) * slowness[plan.structure] for plan in plans]

    def confirm(self, plan):
        self.confirmed.append(plan)
        measured = 1 - self.losses(plan)[0] * self.held_out_surprise
        return Fidelity(metric="cosine", measured=measured, top10_overlap=None, held_out=50)


@pytest.mark.parametrize("surprise", [0.4, 1, 2.5])
@pytest.mark.parametrize("seed", range(5))
def test_the_plan_keeps_the_quality_and_is_about_as_fast_as_the_best_of_all(seed, surprise):
    bench = KnownLayers(seed, surprise=surprise)
    found = search_plan(bench.menu, bench, 0.999)
    every = (ModelPlan(NARROW, layers) for layers in itertools.product((EXACT, HALF, BYTE), repeat=6))
    fastest = min(bench.seconds([plan for plan in every if bench.losses(plan)[0] <= 0.001]))
    assert found.fidelity.measured >= 0.999 and bench.confirmed[-1] == found.plan
    assert bench.seconds([found.plan])[0] <= 1.06 * fastest
    (chosen,) = (point for point in found.frontier if point.chosen)
    assert chosen.quality == pytest.approx(found.fidelity.measured)
    assert {"float32", "bfloat16", "int8"} <= {point.name for point in found.frontier}


def test_a_plan_that_misses_on_the_held_out_texts_gives_way_to_a_more_careful_one():
    bench = KnownLayers(0, layers=20, held_out_surprise=3)
    found = search_plan(bench.menu, bench, 0.998)
    assert len(bench.confirmed) > 1 and found.plan in bench.confirmed[1:] and found.fidelity.measured >= 0.998
    assert BYTE in found.plan.layers


def test_narrow_tensors_are_left_out_where_they_would_use_up_the_quality():
    bench = KnownLayers(0, narrow_loss=0.0005)
    assert search_plan(bench.menu, bench, 0.999).plan.structure == FUSED
    assert search_plan(bench.menu, bench, 0.99).plan.structure == NARROW


def test_a_quality_beyond_float32_ends_with_float32_and_says_that_it_is_missed():
    bench = KnownLayers(0, floor=1e-7)
    found = search_plan(bench.menu, bench, 1 - 1e-9)
    assert set(found.plan.layers) == {EXACT} and found.plan.structure.storage == "float32"
    assert found.fidelity.measured < 1 - 1e-9


def test_an_arithmetic_that_is_no_faster_is_not_chosen():
    bench = KnownLayers(0)
    bench.times |= {(2, choice): bench.times[2, EXACT] for choice in (HALF, BYTE, OTHER_BYTE)}
    layers = search_plan(bench.menu, bench, 0.5).plan.layers
    assert layers == (BYTE, BYTE, EXACT, BYTE, BYTE, BYTE)


def test_a_mix_gives_way_to_a_single_precision_that_is_faster_as_a_whole_and_keeps_the_quality():
    bench = KnownLayers(0)
    misread = {(2, choice): bench.times[2, EXACT] for choice in (HALF, BYTE, OTHER_BYTE)}
    bench.seconds_by_choice = lambda: bench.times | misread
    found = search_plan(bench.menu, bench, 0.5)
    assert [point.name for point in found.frontier if point.chosen] == ["int8"]
    assert found.plan.layers == (BYTE,) * 6 and found.fidelity.measured == 1 - bench.damage(found.plan)
