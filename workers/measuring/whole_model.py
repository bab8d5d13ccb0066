"""In the child: load whole models as users do, compare them with the original, and time them."""

from __future__ import annotations

import functools
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from measure import cores, timing
from measure.inputs import model_inputs
from measure.padding import NotMeasured, padding_ratio, too_slow
from measure.plan import sample_of
from ragtune.runtime.arrays import Array
from ragtune.runtime.model import Model
from ragtune.runtime.model_bundle import write_model_bundle
from tuner.graph.check import WrongModel, check_model
from tuner.trial import Failure
from wire.assembly import read_assembly
from wire.messages import Findings
from workers.measuring import simulated_model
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

_STEP_SECONDS = 900.0
_PROFILE_SECONDS = 1.0
_MOST_PROFILES = 5
_PADDED_SECONDS = 0.05
"""Of real batches, in a pass beside padded ones, unless one batch of each size is more already."""


def check_and_time(announce: Announce, request: ModelRequest) -> list[ModelResult] | BundleFailure:
    task, started = request.task, time.perf_counter()
    probes = (request.folder / "probes").read_bytes()
    graph = read_assembly(request.assemblies[0]).graph
    tokens = simulated_model.affordable_tokens(graph) if graph.steps.offloaded else None
    probes = simulated_model.first_probes(probes, graph.steps, tokens) if tokens else probes
    announce(Step("waiting for cores", math.inf))
    with cores.reserve(task.threads):
        waited, models, reports = time.perf_counter(), [], []
        for number, assembly in enumerate(request.assemblies):
            announce(Step("loading the model", _STEP_SECONDS, number))
            models.append(_load(request, assembly))
            if len(models[-1].accelerators) > 1:
                return BundleFailure(
                    Failure("wrong_result", "its layers need different designs, and an FPGA holds one"), number
                )
            announce(Step("being compared with the original", _STEP_SECONDS, number))
            try:
                reports.append(check_model(models[-1], probes, task.workload.operator.precision or "float32"))
            except WrongModel as error:
                return BundleFailure(Failure("wrong_result", str(error)), number)
        findings = [Findings(reference=report.reference, least_cosine=report.least_cosine) for report in reports]
        if not request.timed:
            return [ModelResult(found, None) for found in findings]

        def before_turn(number: int) -> None:
            announce(Step("being timed", _STEP_SECONDS, number))
            if task.threads > 1:
                cores.settle()

        checked, lengths = time.perf_counter(), timed_lengths(task.workload, graph.steps, request.final)
        sizes, weights = [len(batch) for batch in lengths], task.workload.batch_sizes()
        if tokens:
            whole = [lengths[sizes.index(size)] for size in weights]
            lengths, sizes = [sample_of(batch, tokens // len(whole) + 1) for batch in whole], list(weights)
        rng = np.random.default_rng(0)
        inputs = (model_inputs(graph.steps, batch, rng) for batch in lengths)
        batches = [arrays | {"offsets": offsets} for arrays, offsets in inputs]
        seconds = _profile(models, batches, before_turn)
        if tokens:  # The wall clock would only time the simulator.
            seconds *= [[max(one.sum(), 1) / max(part.sum(), 1)] for one, part in zip(whole, lengths, strict=True)]
            timings = timing.summarise(seconds.sum(axis=2)[None], sizes, weights)
        else:
            calls = [[functools.partial(one, output=one.outputs, **batch) for batch in batches] for one in models]
            effort = replace(timing.FINAL, seconds=4.0 if request.final else 1.0)
            timings = timing.time_in_turns(calls, effort, before_turn, sizes, weights)
        by_call = np.einsum("mbc,b->mc", seconds, [weights[size] / sizes.count(size) for size in sizes])
    phases = {"wait": waited - started, "check": checked - waited, "time": time.perf_counter() - checked}
    return [
        ModelResult(found.model_copy(update={"by_call": row.tolist()}), measurement_of(timed, report.error, phases))
        for found, row, timed, report in zip(findings, by_call, timings, reports, strict=True)
    ]


def time_padding(announce: Announce, request: ModelPaddingRequest) -> float | NotMeasured:
    """On the final round's first batch of each size, and on more while they are quick."""
    task, steps, seconds = request.task, read_assembly(request.assembly).graph.steps, request.timed.by_batch_size
    weights, by_size = task.workload.batch_sizes(), defaultdict[int, list[Array]](list)
    for batch in timed_lengths(task.workload, steps, True):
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
        arrays, offsets = model_inputs(steps, lengths, np.random.default_rng(0))
        batch: dict[str, Any] = arrays | {"offsets": offsets}
        return functools.partial(model, output=model.outputs, **batch)

    def before_turn(_: int) -> None:
        announce(Step("being timed", _STEP_SECONDS))
        if task.threads > 1:
            cores.settle()

    announce(Step("waiting for cores", math.inf))
    with cores.reserve(task.threads):
        announce(Step("loading the model", _STEP_SECONDS))
        model = _load(request, request.assembly)
        calls = list(map(call, real)), list(map(call, full))
        calls[1][0]()  # The first call pays for new memory.
        return padding_ratio(*calls, [len(batch) for batch in real], weights, before_turn)


def _load(request: ModelRequest | ModelPaddingRequest, data: bytes) -> Model:
    assembly, parameters = read_assembly(data), (request.folder / "parameters").read_bytes()
    operator = request.task.workload.operator.canonical()
    bundle = write_model_bundle(operator, assembly.graph.steps, assembly.kernels, parameters)
    del parameters
    return Model(bundle, request.task.threads)


def _profile(models: Sequence[Model], batches: Sequence[dict[str, Any]], before_turn: Any) -> Any:
    """Seconds by model, batch and call, as each model's own clock has them."""
    passes: list[Any] = []
    started = time.perf_counter()
    while len(passes) < _MOST_PROFILES and (not passes or time.perf_counter() < started + _PROFILE_SECONDS):
        rows = []
        for number, model in enumerate(models):
            before_turn(number)
            rows.append([model.profile(**batch) for batch in batches])
        passes.append(rows)
    return timing.typical(np.array(passes))
