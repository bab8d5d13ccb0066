"""In the child: an assembly as a model, and batches to time it on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from measure import cores, timing
from measure.inputs import model_inputs
from measure.plan import sample_of
from ragtune.runtime.arrays import Array
from ragtune.runtime.mapping import map_file
from ragtune.runtime.model import Model
from ragtune.runtime.model_bundle import LooseModel, ModelParts
from ragtune.runtime.steps import Steps
from wire.assembly import Assembly, ModelGraph
from workers.devices import device_of
from workers.measuring.messages import Announce, Step, Task
from workers.measuring.model_batches import timed_lengths

STEP_SECONDS = 900.0
Batch = dict[str, Any]


def load(task: Task, assembly: Assembly, folder: Path) -> Model:
    """As users load it, but with the parameters mapped from the folder's file."""
    graph = assembly.graph
    chunkings = {task.target.device_class: graph.chunking} if graph.chunking else {}
    parts = ModelParts(task.workload.operator.canonical(), graph.steps, assembly.kernels, chunkings=chunkings)
    with (folder / "parameters").open("rb") as file:
        return device_of(task).load_model(LooseModel(parts.to_bytes(), map_file(file)), task)


def random_batches(steps: Steps, lengths: Sequence[Array]) -> list[Batch]:
    rng = np.random.default_rng(0)
    return [arrays | {"offsets": offsets} for arrays, offsets in (model_inputs(steps, each, rng) for each in lengths)]


def turn_starter(announce: Announce, task: Task) -> Callable[[int], None]:
    def before_turn(number: int) -> None:
        announce(Step("being timed", STEP_SECONDS, number))
        if task.threads > 1:
            cores.settle()

    return before_turn


class SampleBatches:
    """Parts of the workload's batches with about so many tokens in all, for comparing many ways to run a model."""

    def __init__(self, announce: Announce, task: Task, graph: ModelGraph, tokens: int) -> None:
        whole, weights = timed_lengths(task, graph.steps, False), task.workload.batch_sizes()
        kept: list[Array] = []
        for size in weights:
            alike = [batch for batch in whole if len(batch) == size]
            share = tokens / len(weights) / max(float(np.mean(alike)) * size, 1)
            kept += alike[: max(int(share), 1)]
        parts = [sample_of(batch, tokens // len(weights) + 1) for batch in kept]
        sizes = [len(batch) for batch in kept]
        self.batches = random_batches(graph.steps, [part[part > 0] for part in parts])
        self.weights = np.array(timing.batch_weights(sizes, weights)) / sum(weights.values())
        """From the seconds of each part to those of a mean batch."""
        self.weights *= [batch.sum() / max(part.sum(), 1) for batch, part in zip(kept, parts, strict=True)]
        start = turn_starter(announce, task)
        self.before_turn: Callable[[int], None] = lambda number: start(0)

    def seconds(self, runs: Sequence[Callable[[Batch], object]], effort: timing.Effort) -> list[float]:
        calls = [[lambda run=run, batch=batch: run(batch) for batch in self.batches] for run in runs]
        return [float(self.weights @ each.by_batch) for each in timing.time_in_turns(calls, effort, self.before_turn)]
