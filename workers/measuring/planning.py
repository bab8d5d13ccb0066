"""In the child: running a menu's plans for the search, with the kernels that this board has."""

from __future__ import annotations

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from measure import cores, timing
from ragtune.runtime.arrays import Array
from ragtune.runtime.model_inputs import prepare
from tuner.graph.check import WrongModel, check_model
from tuner.graph.quality import fidelity
from tuner.graph.quality.menu import Arithmetic, Menu, ModelPlan, Structure
from tuner.graph.quality.samples import JudgedBatch
from tuner.graph.quality.search import Choice, search_plan
from tuner.trial import Failure
from wire.assembly import Assembly, read_assembly
from wire.messages import Findings, LayerChoice, PlanReport
from workers.measuring.chunkings import best_chunking
from workers.measuring.loaded import STEP_SECONDS, Batch, SampleBatches, load
from workers.measuring.messages import Announce, BundleFailure, PlanRequest, Step

_TIMED_TOKENS = 768
"""For each thread."""
_PROFILES = 3
_TIMING = timing.Effort(seconds=0.3, fewest_passes=7)
_DAMAGE_SECONDS = 120.0
"""For trying each layer alone. A slow model gets fewer texts."""
_DAMAGE_TOKENS = 1536
_FEWEST_DAMAGE_TEXTS = 4


def plan_model(announce: Announce, request: PlanRequest) -> Findings | BundleFailure:
    task, assembly = request.task, read_assembly(request.assembly)
    menu = assembly.graph.menu
    assert menu and task.quality
    announce(Step("waiting for cores", math.inf))
    with cores.reserve(task.threads):
        bench = _Bench(announce, request, assembly, menu)
        try:
            agreement = check_model(bench.alone(menu.exact).model, (request.folder / "probes").read_bytes())
        except WrongModel as error:
            return BundleFailure(Failure("wrong_result", str(error)), 0)
        found = search_plan(menu, bench, task.quality)
        loaded = bench.alone(found.plan)
        chunking = best_chunking(announce, task, loaded.graph, loaded.model, loaded.runner(found.plan))
    layers = [
        LayerChoice(
            layer=layer.name[-300:],
            precision=one.precision,  # type: ignore[arg-type]
            smoothing=None if one.smoothing is None else one.smoothing / 100,
        )
        for layer, one in zip(menu.layers, found.plan.layers, strict=True)
    ]
    knobs = found.plan.knobs() | (chunking.model_dump() if chunking else {})
    return Findings(
        reference=agreement.reference,
        least_cosine=agreement.least_cosine,
        quality=found.fidelity,
        plan=PlanReport(knobs=knobs, layers=layers, frontier=found.frontier),
    )


class _Loaded:
    """Some of a menu's calls, with their weights packed."""

    def __init__(self, request: PlanRequest, assembly: Assembly, menu: Menu, calls: Sequence[int]) -> None:
        self.menu = menu.of_calls(calls)
        self.graph, kernels = assembly.graph.of_calls(calls)
        self.steps, (output,) = self.graph.steps, self.graph.timed_outputs
        self.model = load(request.task, Assembly(self.graph, [assembly.kernels[at] for at in kernels]), request.folder)
        self.result = self.steps.outputs[output]

    def route(self, plan: ModelPlan) -> list[int]:
        """The plan's calls for the output that is judged."""
        needed = set(self.steps.calls_for([self.result]))
        return [number for number in self.menu.calls_of(plan) if number in needed]

    def runner(self, plan: ModelPlan) -> Callable[[Batch], Array]:
        route = self.route(plan)
        return lambda batch: self.run(route, *prepare(self.steps, batch))[0]

    def run(
        self, calls: Sequence[int], given: Mapping[str, Array], offsets: Sequence[int], timed: bool = False
    ) -> tuple[Array, dict[int, float]]:
        """The last call's result, and if `timed` the seconds of each."""
        name = self.steps.calls[calls[-1]].output
        result = np.empty(self.steps.values[name].shape(offsets), np.float32)
        return result, self.model.sequence.run(calls, given, {name: result}, offsets, self.model.threads, timed)  # type: ignore[arg-type]


class _Bench:
    def __init__(self, announce: Announce, request: PlanRequest, assembly: Assembly, menu: Menu) -> None:
        self._announce, self._request, self._assembly, self._menu = announce, request, assembly, menu
        assert assembly.graph.text
        self._text, task = assembly.graph.text, request.task
        self._searched, self._held_out = (
            JudgedBatch.from_bytes((request.folder / name).read_bytes()) for name in ("searched", "held_out")
        )
        self._sample = SampleBatches(announce, task, assembly.graph, _TIMED_TOKENS * task.threads)
        self._every_choice: dict[Structure, _Loaded] = {}

    def alone(self, plan: ModelPlan) -> _Loaded:
        return self._load(self._menu.calls_of(plan))

    def seconds_by_choice(self) -> dict[Choice, float]:
        """Calls of one kernel share their mean."""
        loaded, layers = self._loaded(self._menu.structures[0]), self._menu.layers
        precisions = dict.fromkeys(one.precision for layer in layers for one in layer.choices)
        routes = []
        for precision in precisions:
            chosen = (
                next((one for one in each.choices if one.precision == precision), Arithmetic()) for each in layers
            )
            routes.append(loaded.route(replace(self._menu.exact, layers=tuple(chosen))))
        passes = defaultdict[int, list[float]](list)
        for route in routes * _PROFILES:
            self._sample.before_turn(0)
            runs = [loaded.run(route, *prepare(loaded.steps, batch), timed=True)[1] for batch in self._sample.batches]
            for number in route:
                passes[loaded.steps.calls[number].kernel].append(self._sample.weights @ [run[number] for run in runs])
        return {
            (use.layer, use.arithmetic): float(np.median(passes[call.kernel]))
            for call, use in zip(loaded.steps.calls, loaded.menu.uses, strict=True)
            if use.layer is not None and call.kernel in passes
        }

    def damages(self, choices: Sequence[Choice]) -> dict[Choice, float]:
        """It goes through the exact plan once. At each layer, a choice takes over and the rest is run from there."""
        if not choices:
            return {}
        loaded, found = self._loaded(self._menu.structures[0]), {}
        steps, uses, route = loaded.steps, loaded.menu.uses, loaded.route(self._menu.exact)
        numbers = {(use.layer, use.arithmetic): number for number, use in enumerate(uses)}
        tensors, offsets = prepare(steps, self._few_texts)
        for at, number in enumerate(route):
            for choice in (choice for choice in choices if choice[0] == uses[number].layer):
                self._announce(Step("trying a layer's precision", STEP_SECONDS, 0))
                result, _ = loaded.run([numbers[choice], *route[at + 1 :]], tensors, offsets)
                found[choice] = fidelity.damage(self._text, result, self._searched.wanted)
            tensors[steps.calls[number].output], _ = loaded.run([number], tensors, offsets)
            needed = {name for later in route[at + 1 :] for name in steps.calls[later].reads}
            tensors = {name: values for name, values in tensors.items() if name in needed}
        return found

    def damage(self, plan: ModelPlan) -> float:
        return fidelity.damage(self._text, self._runner(plan)(self._few_texts), self._searched.wanted)

    def losses(self, plan: ModelPlan) -> Array:
        return fidelity.losses(self._text, self._outputs(plan, self._searched), self._searched.wanted)

    def confirm(self, plan: ModelPlan) -> fidelity.Fidelity:
        batch = self._held_out
        return fidelity.judge(self._text, self._outputs(plan, batch), batch.wanted, batch.sequences)

    def seconds(self, plans: Sequence[ModelPlan]) -> list[float]:
        return self._sample.seconds([self._runner(plan) for plan in plans], _TIMING)

    def _runner(self, plan: ModelPlan) -> Callable[[Batch], Array]:
        """The structure that is loaded stays so: a plan of another is loaded alone."""
        return (self._every_choice.get(plan.structure) or self.alone(plan)).runner(plan)

    @functools.cached_property
    def _few_texts(self) -> Batch:
        run, batch = self._loaded(self._menu.structures[0]).runner(self._menu.exact), self._searched.first(256)
        started = time.perf_counter()
        run(batch)
        for_a_token = (time.perf_counter() - started) / batch["offsets"][-1]
        half_passes = 1.5 * len(self._menu.layers) + 1
        return self._searched.first(
            min(2 * _DAMAGE_SECONDS / half_passes / for_a_token, _DAMAGE_TOKENS), _FEWEST_DAMAGE_TEXTS
        )

    def _outputs(self, plan: ModelPlan, batch: JudgedBatch) -> Array:
        run = self._loaded(plan.structure).runner(plan)
        self._announce(Step("measuring the quality", STEP_SECONDS, 0))
        return run(dict(batch.inputs))

    def _loaded(self, structure: Structure) -> _Loaded:
        """With every choice, which takes twice float32's memory. So only the latest is kept."""
        if structure not in self._every_choice:
            self._every_choice.clear()
            self._every_choice[structure] = self._load(self._menu.calls_in(structure))
        return self._every_choice[structure]

    def _load(self, calls: Sequence[int]) -> _Loaded:
        self._announce(Step("loading the model", STEP_SECONDS, 0))
        return _Loaded(self._request, self._assembly, self._menu, calls)
