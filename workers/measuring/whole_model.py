"""In the child: load whole models as users do, compare them with the original, and time them."""

from __future__ import annotations

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from measure import cores, timing
from measure.padding import NotMeasured, padding_ratio, too_slow
from measure.plan import sample_of
from ragtune.runtime.arrays import Array
from ragtune.runtime.model import Model
from tuner.graph.check import WrongModel, check_model
from tuner.graph.quality.fidelity import Fidelity, damage, judge
from tuner.graph.quality.samples import JudgedBatch
from tuner.trial import Failure
from wire.assembly import ModelGraph, read_assembly
from wire.messages import Findings
from workers.devices import device_of
from workers.measuring import simulated_model
from workers.measuring.chunkings import best_chunking
from workers.measuring.loaded import STEP_SECONDS, load, random_batches, turn_starter
from workers.measuring.messages import (
    Announce,
    BundleFailure,
    ModelPaddingRequest,
    ModelRequest,
    ModelResult,
    Step,
    measurement_of,
)
from workers.measuring.model_batches import timed_lengths

_BASELINE_TOKENS = 512
_BASELINE_SLACK = 5
_PROFILE_SECONDS = 1.0
_MOST_PROFILES = 5
_PADDED_SECONDS = 0.05
"""Of real batches, in a pass beside padded ones, unless one batch of each size is more already."""


@dataclass(frozen=True)
class _CheckedModel:
    model: Model
    error: float
    findings: Findings


def check_and_time(announce: Announce, request: ModelRequest) -> list[ModelResult] | BundleFailure:
    task, started = request.task, time.perf_counter()
    graph = read_assembly(request.assemblies[0]).graph
    tokens = simulated_model.affordable_tokens(graph, device_of(task).model_work)
    announce(Step("waiting for cores", math.inf))
    with cores.reserve(task.threads):
        reserved_at, checked = time.perf_counter(), []
        for number in range(len(request.assemblies)):
            try:
                checked.append(_check(announce, request, number, tokens))
            except WrongModel as error:
                return BundleFailure(Failure("wrong_result", str(error)), number)
        findings, models = [each.findings for each in checked], [each.model for each in checked]
        if not request.timed:
            return [ModelResult(found, None) for found in findings]
        checked_at = time.perf_counter()
        timings, by_call = _time(announce, request, graph, models, tokens)
        if request.tries_chunkings and not tokens:
            run = functools.partial(models[0], output=graph.timed_outputs)
            chunking = best_chunking(announce, task, graph, models[0], lambda batch: run(**batch))
            findings[0] = findings[0].model_copy(update={"chunking": chunking})
    phases = {
        "wait": reserved_at - started,
        "check": checked_at - reserved_at,
        "time": time.perf_counter() - checked_at,
    }
    return [
        ModelResult(found.model_copy(update={"by_call": row.tolist()}), measurement_of(timed, each.error, phases))
        for each, found, row, timed in zip(checked, findings, by_call, timings, strict=True)
    ]


def _check(announce: Announce, request: ModelRequest, number: int, tokens: int | None) -> _CheckedModel:
    """Load one of the assemblies, and compare it with the original on at most `tokens`. Raises `WrongModel`."""
    task, assembly = request.task, read_assembly(request.assemblies[number])
    announce(Step("loading the model", STEP_SECONDS, number))
    model = load(task, assembly, request.folder)
    if len(model.accelerators) > 1:
        raise WrongModel("its layers need different designs, and an FPGA holds one")
    announce(Step("being compared with the original", STEP_SECONDS, number))
    probes = (request.folder / "probes").read_bytes()
    if tokens:
        probes = simulated_model.first_probes(probes, assembly.graph.steps, tokens)
    report = check_model(model, probes, None if task.quality else task.workload.operator.precision or "float32")
    quality = None if tokens else _quality(request, assembly.graph, model)
    findings = Findings(reference=report.reference, least_cosine=report.least_cosine, quality=quality)
    return _CheckedModel(model, report.error, findings)


def _time(
    announce: Announce, request: ModelRequest, graph: ModelGraph, models: Sequence[Model], tokens: int | None
) -> tuple[list[timing.Timing], Array]:
    """Each model's time, and its seconds in each call. With `tokens`, they are scaled up from a sample of so many."""
    task, outputs = request.task, graph.timed_outputs
    lengths, weights = timed_lengths(task, graph.steps, request.final), task.workload.batch_sizes()
    sizes, before_turn = [len(batch) for batch in lengths], turn_starter(announce, task)
    if tokens:  # The wall clock would only time the simulator.
        whole, sizes = [lengths[sizes.index(size)] for size in weights], list(weights)
        samples = [sample_of(batch, tokens // len(whole) + 1) for batch in whole]
        seconds = _profile(models, outputs, random_batches(graph.steps, samples), before_turn)
        seconds *= [[max(one.sum(), 1) / max(part.sum(), 1)] for one, part in zip(whole, samples, strict=True)]
        timings = timing.summarise(seconds.sum(axis=2)[None], sizes, weights)
    else:
        batches = random_batches(graph.steps, lengths)
        seconds = _profile(models, outputs, batches, before_turn)
        calls = [[functools.partial(one, output=outputs, **batch) for batch in batches] for one in models]
        effort = replace(timing.FINAL, seconds=4.0 if request.final else 1.0)
        timings = timing.time_in_turns(calls, effort, before_turn, sizes, weights)
    return timings, np.einsum("mbc,b->mc", seconds, timing.batch_weights(sizes, weights))


def time_padding(announce: Announce, request: ModelPaddingRequest) -> float | NotMeasured:
    """On the final round's first batch of each size, and on more while they are quick."""
    task, assembly, seconds = request.task, read_assembly(request.assembly), request.timed.by_batch_size
    steps = assembly.graph.steps
    weights, by_size = task.workload.batch_sizes(), defaultdict[int, list[Array]](list)
    for batch in timed_lengths(task, steps, True):
        by_size[len(batch)].append(batch)
    count = max(int(_PADDED_SECONDS / sum(seconds.values())), 1)
    real = [batch for batches in by_size.values() for batch in batches[:count]]
    if all(batch.min() == batch.max() for batch in real):
        return 1.0
    full = [np.full_like(batch, batch.max()) for batch in real]
    expected = sum(seconds[len(batch)] * len(batch) * batch.max() / max(batch.sum(), 1) for batch in real)
    if objection := too_slow(expected, sum(seconds.values())):
        return objection

    def call(lengths: Array) -> timing.Call:
        return functools.partial(model, output=assembly.graph.timed_outputs, **random_batches(steps, [lengths])[0])

    announce(Step("waiting for cores", math.inf))
    with cores.reserve(task.threads):
        announce(Step("loading the model", STEP_SECONDS))
        model = load(task, assembly, request.folder)
        calls = list(map(call, real)), list(map(call, full))
        calls[1][0]()  # The first call pays for new memory.
        return padding_ratio(*calls, [len(batch) for batch in real], weights, turn_starter(announce, task))


def _quality(request: ModelRequest, graph: ModelGraph, model: Model) -> Fidelity | None:
    """On the held-out texts. Raises `WrongModel` if that is less than was asked for."""
    asked = request.task.quality
    if not graph.held_out or graph.text is None:
        return None
    batch, output = JudgedBatch.from_bytes((request.folder / "held_out").read_bytes()), graph.text.main_output
    if not request.timed:
        # The baseline rounds no more than the weights, and is many times slower. A few texts show that it is sound.
        few: dict[str, Any] = batch.first(_BASELINE_TOKENS)
        loss = damage(graph.text, model(**few, output=output), batch.wanted)
        if asked and loss > _BASELINE_SLACK * (1 - asked):
            raise WrongModel(f"on a few held-out texts, the baseline libraries have a quality of only {1 - loss:.6f}")
        return None
    inputs: dict[str, Any] = dict(batch.inputs)
    found = judge(graph.text, model(**inputs, output=output), batch.wanted, batch.sequences)
    if asked and found.measured < asked:
        raise WrongModel(f"its {found.metric} on the held-out texts is {found.measured:.6f}, below {asked}")
    return found


def _profile(
    models: Sequence[Model],
    outputs: Sequence[str],
    batches: Sequence[dict[str, Any]],
    before_turn: Callable[[int], None],
) -> Any:
    """Seconds by model, batch and call, as each model's own clock has them."""
    passes: list[Any] = []
    started = time.perf_counter()
    while len(passes) < _MOST_PROFILES and (not passes or time.perf_counter() < started + _PROFILE_SECONDS):
        rows = []
        for number, model in enumerate(models):
            before_turn(number)
            rows.append([model.profile(outputs, **batch) for batch in batches])
        passes.append(rows)
    return timing.typical(np.array(passes))
