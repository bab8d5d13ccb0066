"""Find each peer's best micro-batch size on one batch, then time those, padded PyTorch and the bundle in turns."""

from __future__ import annotations

import functools
import importlib.metadata
import logging
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ragtune import Model, Workload, load
from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.arrays import Array
from ragtune.runtime.target import host_target
from service.bench.contest import SEED, throttling_notes, timed_pass
from service.bench.contestant import Contestant, Prepared, of_engine
from service.bench.layouts import Batch, Layout, as_float32, variants
from service.bench.models import peers
from service.bench.peers import Engine
from service.bench.results import OURS, Contest, Entry, Report
from service.bench.screening import difference
from tuner import cores

_PASS_TOKENS = 1500
_SCREENED_TOKENS = 1000
_MOST_BATCHES = 16
_LEAST_COSINE = 0.75
"""Of whole outputs, where one side is cheaper than float32. It only shows that both computed the same model:
on long random sequences, ONNX Runtime's int8 falls below 0.9."""
_FLOAT32_DIFFERENCE = 1e-3

_load = functools.lru_cache(maxsize=4)(load)


def run_model_bench(
    bundles: Sequence[str], originals: Sequence[str], workload: Workload, threads: int, seconds: float
) -> list[Report]:
    """A report for each bundle. They are of one model, and outputs are compared with the first's."""
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="torch|transformers|onnx|openvino")
    models: list[Model] = [_load(bundle, threads) for bundle in bundles]
    if any(model.accelerators for model in models):
        raise InputError("this model runs partly in a simulator, whose time does not rank against a measured one")
    int8 = any(model.manifest.operator.get("precision") == "int8" for model in models)
    engines = dict(found for original in originals for found in peers.engines(original, int8, threads))
    with cores.reserve(threads):
        by_size = [_contests(models, engines, _draw(models[0], workload, n), seconds) for n in workload.batch_sizes()]
    notes = [] if engines else ["No peer ran: name the model with --original, and pip install 'ragtune[bench]'."]
    return [
        Report(
            operator=model.manifest.operator,
            device_class=host_target().device_class,
            threads=threads,
            schedule={},
            versions={library: importlib.metadata.version(peers.PACKAGES[library]) for library in engines},
            notes=notes + throttling_notes(),
            contests=list(contests),
        )
        for model, contests in zip(models, zip(*by_size, strict=True), strict=True)
    ]


def _draw(model: Model, workload: Workload, size: int) -> list[Batch]:
    """Batches that the search never saw, the most typical first, with random tokens."""
    drawn = [each["offsets"] for each in workload.draw(size, _MOST_BATCHES, SEED, held_out=True)]
    drawn = [np.minimum(lengths, model.steps.max_length or lengths) for lengths in drawn if lengths.any()]
    if not drawn:
        raise InputError(f"the batches of size {size} have no tokens, so there is nothing to time")
    mean = np.mean([lengths.sum() for lengths in drawn])
    count = max(1, int(_PASS_TOKENS / mean))
    drawn = sorted(drawn if count == 1 else drawn[:count], key=lambda lengths: abs(lengths.sum() - mean))[:count]
    if any(model.steps.values[name].rows != "T" for name in model.inputs):
        raise InputError("the peers can be given only inputs that have a row for each token")
    rng, batches = np.random.default_rng(SEED), []
    for lengths in drawn:
        lengths, arrays = lengths[lengths > 0], dict[str, Array]()
        for each in model.steps.inputs:
            shape = (lengths.sum(), *model.steps.values[each.name].sizes)
            if model.steps.values[each.name].dtype == "float32":
                arrays[each.name] = rng.standard_normal(shape, np.float32)
            elif not each.optional:
                arrays[each.name] = rng.integers(0, each.below or 1, shape)
        batches.append(Batch(arrays, np.concatenate([[0], np.cumsum(lengths)])))
    return batches


def _contests(models: list[Model], engines: dict[str, Engine], batches: list[Batch], seconds: float) -> list[Contest]:
    """The first pass also compares outputs. Screening has warmed everybody up before it."""
    model, sample = models[0], _middle(batches[0])
    contestants: list[Contestant] = [functools.partial(_ours, each) for each in models]
    precisions = (each.manifest.operator.get("precision", "float32") for each in models)
    entries = [Entry(library=f"{OURS}_{precision}", layout="bundle") for precision in precisions]
    for contestant in contestants:
        contestant(sample).first_run()
    for library, engine in engines.items():
        padded = [Layout("padded")] if library == "pytorch" and len(batches[0].lengths) > 1 else []
        for layout in dict.fromkeys([_best_layout(model, engine, sample), *padded]):
            contestants.append(_contestant(model, engine, layout))
            entries.append(Entry(library=library, layout=layout.name, variant=engine.name + layout.setting))
    prepared = [[contestant(batch) for batch in batches] for contestant in contestants]
    passes, deadline = [np.zeros((len(prepared), len(batches)))], time.perf_counter() + seconds
    for turn, entry in enumerate(entries):
        cores.settle()
        passes[0][turn], outputs = zip(*(each.first_run() for each in prepared[turn]), strict=True)
        output = np.concatenate(outputs)
        if turn == 0:
            expected = output
        entry.difference = _compare(model, entry, output, expected)
    while len(passes) < 2 or time.perf_counter() < deadline:
        passes.append(timed_pass(prepared, len(passes) + 1))
    # The lower median: of two passes, the first may have paid for new memory.
    times = np.quantile(passes, 0.5, axis=0, method="lower").mean(1)
    for entry, mean in zip(entries, times, strict=True):
        entry.seconds, entry.timing = float(mean), "interleaved"
    shared: dict[str, Any] = {"batch_size": len(batches[0].lengths), "batches": len(batches), "passes": len(passes)}
    ranked = sorted(entries[len(models) :], key=lambda entry: entry.seconds or 0)
    return [
        Contest(
            seconds=own.seconds or 0,
            default_seconds=None,
            peers=[peer for peer in ranked if peer.is_float32 or own.library.endswith("int8")],
            **shared,
        )
        for own in entries[: len(models)]
    ]


def _ours(model: Model, batch: Batch) -> Prepared:
    return Prepared([functools.partial(model, output=None, **batch.arguments)], lambda outputs: outputs[0].reshape(-1))


def _middle(batch: Batch) -> Batch:
    """Of a large batch, the sequences in the middle by length, whose micro-batches pad as the others' do."""
    lengths, count = batch.lengths, len(batch.lengths)
    while count >= 16 and count * lengths.mean() > _SCREENED_TOKENS:
        count //= 2
    kept = np.zeros(len(lengths), bool)
    kept[np.argsort(lengths)[(len(lengths) - count) // 2 :][:count]] = True
    arrays = {name: values[kept.repeat(lengths)] for name, values in batch.arrays.items()}
    return Batch(arrays, np.concatenate([[0], np.cumsum(lengths[kept])]))


def _contestant(model: Model, engine: Engine, layout: Layout) -> Contestant:
    by_token = of_engine(engine, layout)
    if model.steps.values[model.steps.outputs[model.outputs[0]]].rows == "T":
        return by_token

    def by_sequence(batch: Batch) -> Prepared:
        order = np.argsort(np.concatenate(layout.groups(batch.lengths)))
        return replace(by_token(batch), join=lambda parts: np.concatenate([*map(as_float32, parts)])[order].ravel())

    return by_sequence


def _best_layout(model: Model, engine: Engine, batch: Batch) -> Layout:
    """Larger micro-batches save calls, but add padding and leave the cache: once they lose, they always will."""
    count, times = len(batch.lengths), dict[Layout, float]()
    for layout in [Layout("loop"), *variants("sorted", count + 1)]:
        prepared = _contestant(model, engine, layout)(batch)
        prepared.calls[0]()  # The first piece is the largest, and pays for new memory.
        cores.settle()
        times[layout] = prepared.seconds()
        if times[layout] > 1.03 * min(times.values()):
            break
    return min(times, key=times.__getitem__)


def _compare(model: Model, entry: Entry, output: Array, expected: Array) -> float:
    if output.shape != expected.shape:
        raise InputError(f"the first output of {entry.library} is not {model.outputs[0]}: is this the original?")
    gap = difference(output, expected)
    cosine = output @ expected / (np.linalg.norm(output) * np.linalg.norm(expected))
    is_exact = entry.is_float32 and "precision" not in model.manifest.operator
    if not (gap <= _FLOAT32_DIFFERENCE if is_exact else cosine >= _LEAST_COSINE):
        raise RagtuneError(f"{entry.label} differs from the bundle by {gap:.0e} of the scale: is this the original?")
    return gap
