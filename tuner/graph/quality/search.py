"""The fastest plan that keeps a quality, from what a board measures.

1. Each layer's choices are timed, and tried alone on a few texts. Rounding errors of different layers are nearly
   independent, so their losses add up, and the best mix within a loss is a knapsack problem.
2. With that mix, the structures are timed.
3. Mixes are run on all of the search's texts, and the knapsack's size is corrected until one just keeps the quality,
   with a margin for the chance of which texts those are.
4. It is confirmed on the held-out texts. If it misses there, the next is a more careful one.
5. It is timed whole beside the single precisions and other mixes, and gives way to a faster one that keeps the quality.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Protocol

import numpy as np
from pydantic import Field

from ragtune.runtime.arrays import Array
from ragtune.runtime.manifest import Frozen
from tuner.graph.quality.fidelity import Fidelity
from tuner.graph.quality.menu import Arithmetic, Menu, ModelPlan

Choice = tuple[int, Arithmetic]
"""A layer's number, and an arithmetic for it."""

_STANDARD_ERRORS = 2.0
_CORRECTIONS = 5
_CLOSE_ENOUGH = 0.94
_RETREAT = 0.7
_BUCKETS = 4000
_LEAST_GAIN = 0.03
"""Of a layer's time. For less, it keeps the more exact arithmetic."""
_PLAN_GAIN = 0.01
"""What a plan must save, when it is timed whole, to take the place of another."""
_STORAGE_SHARE = 0.1
"""Of the loss that is allowed, the most that narrow tensors may take."""


class Point(Frozen):
    """A plan that was timed, with its quality on the search's texts."""

    name: Annotated[str, Field(max_length=100)]
    seconds: Annotated[float, Field(ge=0, le=1e30)]
    quality: Annotated[float, Field(ge=-1, le=1)]
    chosen: bool = False


class PlanBench(Protocol):
    """A board that runs a menu's plans. Times are for one of the workload's batches."""

    def seconds_by_choice(self) -> dict[Choice, float]: ...

    def damages(self, choices: Sequence[Choice]) -> dict[Choice, float]:
        """The loss that each causes alone, on a few texts."""

    def damage(self, plan: ModelPlan) -> float:
        """On the same few texts."""

    def losses(self, plan: ModelPlan) -> Array:
        """On each of the search's texts."""

    def seconds(self, plans: Sequence[ModelPlan]) -> list[float]:
        """Timed in turns."""

    def confirm(self, plan: ModelPlan) -> Fidelity:
        """On the held-out texts."""


@dataclass(frozen=True)
class Found:
    plan: ModelPlan
    fidelity: Fidelity
    """It misses the quality only if float32 does."""
    frontier: list[Point]


def search_plan(menu: Menu, bench: PlanBench, quality: float) -> Found:
    allowed, seconds = 1 - quality, bench.seconds_by_choice()
    knapsack = _Knapsack(menu, seconds, _damages(menu, bench, seconds))
    names, tried = _single_precisions(menu) | {menu.exact: "float32"}, _Tried(bench)
    for plan in names:  # While their structure is still loaded.
        tried.mean(plan)
    knapsack.exact = _best_structure(menu, bench, knapsack.within(allowed), allowed)
    size = _correct(knapsack, tried, allowed)
    for plan in _retreats(knapsack, size):
        if (fidelity := bench.confirm(plan)).measured >= quality:
            break
    cheapest = knapsack.loss_of(knapsack.within(math.inf))
    plans = list(dict.fromkeys([*names, plan, *tried.losses, *(knapsack.within(cheapest / part) for part in (2, 8))]))
    times = dict(zip(plans, bench.seconds(plans), strict=True))
    fastest = min((each for each in plans if tried.bound(each) <= allowed), key=times.__getitem__, default=plan)
    if times[fastest] < (1 - _PLAN_GAIN) * times[plan] and (confirmed := bench.confirm(fastest)).measured >= quality:
        plan, fidelity = fastest, confirmed
    frontier = [
        Point(name=names.get(each, "mix"), seconds=time, quality=max(1 - tried.mean(each), -1), chosen=each == plan)
        for each, time in times.items()
    ]
    return Found(plan, fidelity, sorted(frontier, key=lambda point: point.seconds))


def _damages(menu: Menu, bench: PlanBench, seconds: Mapping[Choice, float]) -> dict[Choice, float]:
    """Only of the choices that save time. Each run takes half a pass on average, so not all are made."""
    faster = [choice for choice in seconds if seconds[choice] < (1 - _LEAST_GAIN) * seconds[choice[0], Arithmetic()]]
    int8 = [[(at, one) for one in layer.choices if one.precision == "int8"] for at, layer in enumerate(menu.layers)]
    gaining = {layer for layer, _ in faster}
    firsts = [choices[0] for choices in int8 if choices and choices[0][0] in gaining]
    damages = bench.damages(firsts)
    # Another smoothing can matter only where the first does much harm.
    worst = sorted(firsts, key=lambda choice: -damages[choice])[: math.ceil(len(firsts) / 3)]
    damages |= bench.damages([choice for layer, _ in worst for choice in int8[layer][1:] if choice in faster])
    # bfloat16's loss is tiny beside int8's, and falls on the same layers.
    if halves := [choice for choice in faster if choice[1].precision == "bfloat16"]:
        layers = tuple(dict(halves).get(at, Arithmetic()) for at in range(len(menu.layers)))
        shares = np.array([damages[int8[layer][0]] if int8[layer] else 0.0 for layer, _ in halves]) + 1e-30
        together = bench.damage(replace(menu.exact, layers=layers))
        damages |= dict(zip(halves, (together * shares / shares.sum()).tolist(), strict=True))
    return {choice: damage for choice, damage in damages.items() if choice in faster}


class _Knapsack:
    def __init__(self, menu: Menu, seconds: Mapping[Choice, float], damages: Mapping[Choice, float]) -> None:
        self.exact, self._seconds, self.damages = menu.exact, seconds, damages

    def loss_of(self, plan: ModelPlan) -> float:
        """As predicted."""
        return sum(self.damages.get(choice, 0.0) for choice in enumerate(plan.layers))

    def within(self, loss: float) -> ModelPlan:
        """The fastest plan whose predicted loss is no more."""
        bucket = min(loss, 2 * sum(self.damages.values())) / _BUCKETS
        if bucket <= 0:
            return self.exact
        saved, picks = np.zeros(_BUCKETS + 1), []
        for layer in range(len(self.exact.layers)):
            choices = sorted((each for each in self.damages if each[0] == layer), key=self.damages.__getitem__)
            sizes = [0, *(round(min(self.damages[choice] / bucket, _BUCKETS + 1)) for choice in choices)]
            options = np.full((len(sizes), _BUCKETS + 1), -np.inf)
            options[0] = saved
            for row, choice in enumerate(choices, 1):
                gain = self._seconds[layer, Arithmetic()] - self._seconds[choice]
                options[row, sizes[row] :] = saved[: _BUCKETS + 1 - sizes[row]] + gain
            saved = options.max(0)
            picks.append(([Arithmetic(), *(arithmetic for _, arithmetic in choices)], sizes, options.argmax(0)))
        room, layers = _BUCKETS, []
        for arithmetics, sizes, best in reversed(picks):
            layers.append(arithmetics[best[room]])
            room -= sizes[best[room]]
        return replace(self.exact, layers=tuple(reversed(layers)))


def _best_structure(menu: Menu, bench: PlanBench, mix: ModelPlan, allowed: float) -> ModelPlan:
    """The exact plan, in the structure in which the mix runs fastest."""
    structures = list(menu.structures)
    narrow = next((each for each in structures if each.storage != "float32"), None)
    if narrow and bench.damage(menu.exact.with_structure(narrow)) > _STORAGE_SHARE * allowed:
        structures = [each for each in structures if each.storage == "float32"]
    best = structures[0]
    for other in structures[1:]:  # Two at a time, since each holds the weights.
        held, challenged = bench.seconds([mix.with_structure(best), mix.with_structure(other)])
        if challenged < (1 - _PLAN_GAIN) * held:
            best = other
    return menu.exact.with_structure(best)


class _Tried:
    def __init__(self, bench: PlanBench) -> None:
        self._bench = bench
        self.losses: dict[ModelPlan, Array] = {}

    def mean(self, plan: ModelPlan) -> float:
        if plan not in self.losses:
            self.losses[plan] = self._bench.losses(plan)
        return float(self.losses[plan].mean())

    def bound(self, plan: ModelPlan) -> float:
        """What the mean loss on other such texts is unlikely to pass."""
        return self.mean(plan) + _STANDARD_ERRORS * float(self.losses[plan].std() / math.sqrt(len(self.losses[plan])))


def _correct(knapsack: _Knapsack, tried: _Tried, allowed: float) -> float:
    """The largest size of the knapsack whose plan was seen to keep the quality; or if none was, the next to try."""
    kept, missed, size = 0.0, math.inf, allowed
    for _ in range(_CORRECTIONS):
        plan = knapsack.within(size)
        bound, predicted = tried.bound(plan), knapsack.loss_of(plan)
        if bound > allowed:
            missed = min(size, predicted)
        else:
            kept = size
            if bound > _CLOSE_ENOUGH * allowed or plan == knapsack.within(math.inf):
                break
        size = (predicted or size) * (1 + _CLOSE_ENOUGH) / 2 * allowed / max(bound, allowed / 8)
        if not kept < size < missed:
            size = (kept + min(missed, 2 * kept or missed)) / 2
    return kept or size


def _retreats(knapsack: _Knapsack, size: float) -> Iterator[ModelPlan]:
    """Ever more careful plans, down to float32 with nothing narrow."""
    step = _RETREAT
    while (plan := knapsack.within(size)) != knapsack.exact and step > 1e-6:
        yield plan
        size, step = min(size, knapsack.loss_of(plan)) * step, step * step
    yield knapsack.exact.with_structure(knapsack.exact.structure.model_copy(update={"storage": "float32"}))


def _single_precisions(menu: Menu) -> dict[ModelPlan, str]:
    """What `precision` gives: every product in it, and attention in bfloat16 where the board has that."""
    plans = {}
    for name in ("int8", "bfloat16"):
        layers = []
        for layer in menu.layers:
            fitting = (one for one in layer.choices if one.precision == "bfloat16" or one.smoothing is not None)
            by_precision = {one.precision: one for one in reversed(list(fitting))}
            layers.append(by_precision.get(name) or by_precision.get("bfloat16") or Arithmetic())
        plans[replace(menu.exact, layers=tuple(layers))] = name
    return plans
