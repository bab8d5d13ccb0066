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


def check_and_time(announce: Announce, request: ModelRequest) -> list[ModelResult] | BundleFailure:
    task, started = request.task, time.perf_counter()
    probes = (request.folder / "probes").read_bytes()
    graph = read_assembly(request.assemblies[0]).graph
    tokens = simulated_model.affordable_tokens(graph, device_of(task).model_work)
    probes = simulated_model.first_probes(probes, graph.steps, tokens) if tokens else probes
    precision = None if task.quality else task.workload.operator.precision or "float32"
    announce(Step("waiting for cores", math.inf))
    with cores.reserve(task.threads):
        waited, models, errors, findings = time.perf_counter(), [], [], []
        for number, assembly in enumerate(map(read_assembly, request.assemblies)):
            announce(Step("loading the model", STEP_SECONDS, number))
            models.append(load(task, assembly, request.folder))
            if len(models[-1].accelerators) > 1:
                return BundleFailure(
                    Failure("wrong_result", "its layers need different designs, and an FPGA holds one"), number
                )
            announce(Step("being compared with the original", STEP_SECONDS, number))
            try:
                report = check_model(models[-1], probes, precision)
                quality = None if tokens else _quality(request, assembly.graph, models[-1])
            except WrongModel as error:
                return BundleFailure(Failure("wrong_result", str(error)), number)
            errors.append(report.error)
            findings.append(Findings(reference=report.reference, least_cosine=report.least_cosine, quality=quality))
        if not request.timed:
            return [ModelResult(found, None) for found in findings]

        before_turn, outputs = turn_starter(announce, task), graph.timed_outputs
        checked, lengths = time.perf_counter(), timed_lengths(task, graph.steps, request.final)
        sizes, weights = [len(batch) for batch in lengths], task.workload.batch_sizes()
        if tokens:
            whole = [lengths[sizes.index(size)] for size in weights]
            lengths, sizes = [sample_of(batch, tokens // len(whole) + 1) for batch in whole], list(weights)
        batches = random_batches(graph.steps, lengths)
        seconds = _profile(models, outputs, batches, before_turn)
        if tokens:  # The wall clock would only time the simulator, on a sample.
            seconds *= [[max(one.sum(), 1) / max(part.sum(), 1)] for one, part in zip(whole, lengths, strict=True)]
            timings = timing.summarise(seconds.sum(axis=2)[None], sizes, weights)
        else:
            calls = [[functools.partial(one, output=outputs, **batch) for batch in batches] for one in models]
            effort = replace(timing.FINAL, seconds=4.0 if request.final else 1.0)
            timings = timing.time_in_turns(calls, effort, before_turn, sizes, weights)
        if request.tries_chunkings and not tokens:
            chunking = best_chunking(announce, task, graph, models[0], lambda batch: models[0](output=outputs, **batch))
            findings[0] = findings[0].model_copy(update={"chunking": chunking})
        by_call = np.einsum("mbc,b->mc", seconds, [weights[size] / sizes.count(size) for size in sizes])
    phases = {"wait": waited - started, "check": checked - waited, "time": time.perf_counter() - checked}
    return [
        ModelResult(found.model_copy(update={"by_call": row.tolist()}), measurement_of(timed, error, phases))
        for found, row, timed, error in zip(findings, by_call, timings, errors, strict=True)
    ]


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
    models: Sequence[Model], outputs: Sequence[str], batches: Sequence[dict[str, Any]], before_turn: Any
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
