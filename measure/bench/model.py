"""Find each peer's best micro-batch size on one batch, then time those, padded PyTorch and the bundle in turns."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from measure import cores
from measure.bench.implementation import SEED, Implementation, Prepared, interleaved
from measure.bench.layouts import BatchLayout, RaggedBatch
from measure.bench.model_layouts import best_layout, in_layout, middle
from measure.bench.peers import models as peers
from measure.bench.peers.engine import Engine
from measure.bench.peers.models.original import Original, Unsupported
from measure.bench.results import OURS, Comparison, Entry, Report, report_of
from measure.check import difference
from measure.inputs import model_inputs
from ragtune import Model, Workload, load
from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.arrays import Array

_PASS_TOKENS = 1500
_CALIBRATION_SEQUENCES = 32
_MOST_BATCHES = 16
_FEWEST_PASSES = 2
_LEAST_COSINE = 0.75
"""Of whole outputs, where one side is cheaper than float32. It only shows that both computed the same model:
on long random sequences, ONNX Runtime's int8 falls below 0.9."""
_FLOAT32_DIFFERENCE = 1e-3

_load = functools.lru_cache(maxsize=4)(load)


def run_model_bench(
    bundles: Sequence[str], originals: Sequence[str], workload: Workload, threads: int, seconds: float
) -> list[Report]:
    """A report for each bundle. They are of one model, and outputs are compared with the first's."""
    models: list[Model] = [_load(bundle, threads) for bundle in bundles]
    if any(model.accelerators for model in models):
        raise InputError("this model runs partly in a simulator, whose time does not rank against a measured one")
    batches = [draw_model_batches(models[0], workload, size) for size in workload.batch_sizes()]
    # Random tokens calibrate a peer's int8 well enough for its speed, and its quality is not reported.
    samples = BatchLayout("loop").split(batches[0][0])[:_CALIBRATION_SEQUENCES]
    engines, notes = {}, []
    for source in originals:
        for library in (name for model in models for name in peers.libraries_for(source, cheapest_precision(model))):
            try:
                engines[library] = peers.engine(library, Original(source, threads, samples=samples))
            except Unsupported as reason:
                notes.append(f"{library} was left out: {reason}.")
    with cores.reserve(threads):
        by_size = [_comparisons(models, engines, each, seconds) for each in batches]
    if not engines:
        notes.append("No peer ran: name the model with --original, and pip install 'ragtune[bench]'.")
    notes, packages = list(dict.fromkeys(notes)), {name: peers.LIBRARIES[name].packages[0] for name in engines}
    return [
        report_of(model.manifest.operator, threads, {}, packages, notes, comparisons)
        for model, comparisons in zip(models, zip(*by_size, strict=True), strict=True)
    ]


def draw_model_batches(model: Model, workload: Workload, size: int) -> list[RaggedBatch]:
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
        arrays, offsets = model_inputs(model.steps, lengths[lengths > 0], rng)
        required = {each.name: arrays[each.name] for each in model.steps.inputs if not each.optional}
        batches.append(RaggedBatch(required, offsets))
    return batches


def _comparisons(
    models: list[Model], engines: dict[str, Engine], batches: list[RaggedBatch], seconds: float
) -> list[Comparison]:
    """Comparing the outputs first also pays for new memory, so that no timed pass does."""
    model, sample = models[0], middle(batches[0])
    by_token = model.steps.values[model.steps.outputs[model.outputs[0]]].rows == "T"
    implementations: list[Implementation] = [functools.partial(_ours, each) for each in models]
    precisions = [cheapest_precision(each) for each in models]
    entries = [Entry(library=f"{OURS}_{precision}", layout="bundle") for precision in precisions]
    for library, engine in engines.items():
        padded = [BatchLayout("padded")] if library == "pytorch" and len(batches[0].lengths) > 1 else []
        for layout in dict.fromkeys([best_layout(engine, sample), *padded]):
            implementations.append(in_layout(engine, layout, by_token))
            entries.append(Entry(library=library, layout=layout.name, variant=engine.name + layout.setting))
    prepared = [[implementation(batch) for batch in batches] for implementation in implementations]
    expected = None
    for entry, row in zip(entries, prepared, strict=True):
        output = np.concatenate([each.output()[0] for each in row])
        expected = output if expected is None else expected
        entry.difference = compare_outputs(model, entry, output, expected)
    times = interleaved(prepared, seconds, _FEWEST_PASSES)
    for entry, found in zip(entries, times, strict=True):
        entry.seconds, entry.timing = found.seconds, "interleaved"
    ranked = sorted(entries[len(models) :], key=lambda entry: entry.seconds or 0)
    return [
        Comparison(
            batch_size=len(batches[0].lengths),
            batches=len(batches),
            passes=times[0].passes,
            seconds=own.seconds or 0,
            default_seconds=None,
            peers=[peer for peer in ranked if peers.is_permitted(peer.library, precision)],
        )
        for own, precision in zip(entries, precisions, strict=False)
    ]


def _ours(model: Model, batch: RaggedBatch) -> Prepared:
    return Prepared([functools.partial(model, output=None, **batch.arguments)], lambda outputs: [outputs[0].ravel()])


def cheapest_precision(model: Model) -> str:
    """The least that a bundle may compute in. Its peers may compute in that too."""
    operator = model.manifest.operator
    return "int8" if "quality" in operator else str(operator.get("precision", "float32"))


def compare_outputs(model: Model, entry: Entry, output: Array, expected: Array) -> float:
    if output.shape != expected.shape:
        raise InputError(f"the first output of {entry.library} is not {model.outputs[0]}: is this the original?")
    gap = difference(output, expected)
    cosine = output @ expected / (np.linalg.norm(output) * np.linalg.norm(expected))
    is_exact = entry.is_float32 and cheapest_precision(model) == "float32"
    if not (gap <= _FLOAT32_DIFFERENCE if is_exact else cosine >= _LEAST_COSINE):
        raise RagtuneError(f"{entry.label} differs from the bundle by {gap:.0e} of the scale: is this the original?")
    return gap
