"""Streaming a model whose CPU and accelerator parts take equally long, in wall time against the simulator."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import click
import numpy as np

import ragtune
from ragtune.runtime.model_bundle import ModelParts
from ragtune.runtime.parameters import pack_parameters
from ragtune.runtime.target import host_target
from tuner.backends import get_backend
from tuner.backends.fpga.parts import DEFAULT_PART, part_named
from tuner.graph.builder import Builder
from tuner.graph.compiler import compile_graph
from tuner.graph.ir import TOKENS, TensorType

WIDTH, LENGTH = 64, 1024


def build(attentions: int) -> ragtune.Model:
    """One linear layer for the accelerator, and then so many attentions for the CPU, with default schedules."""
    b, weight = Builder(), np.random.default_rng(0).standard_normal((WIDTH, WIDTH)) / WIDTH**0.5
    x = y = b.add("linear", b.input("x", TensorType((TOKENS, WIDTH))), b.constant(weight))
    for _ in range(attentions):
        y = b.add("attention", y, x, x, heads=2, scale=0.2)
    compiled, bundles = compile_graph(b.finish({"out": y}), "int8", accelerator="fpga"), []
    for at, kernel in enumerate(compiled.kernels):
        target = part_named(DEFAULT_PART).target if at in compiled.steps.offloaded else host_target()
        backend = get_backend(target.backend)
        bundles.append(backend.build(kernel, backend.space(kernel, target, 1).default, target, 1))
    return ragtune.load(ModelParts({}, compiled.steps, bundles).to_bytes(pack_parameters(compiled.parameters)), 1)


def parts(model: ragtune.Model, batch: dict[str, np.ndarray]) -> tuple[float, float]:
    """The seconds of the CPU's kernels, and of the rest of a call."""
    times = []
    for _ in range(7):
        whole, by_call = timed(lambda: model.profile(**batch))
        cpu = sum(each for each, call in zip(by_call, model.steps.calls, strict=True) if not call.accelerator)
        times.append((cpu, whole - cpu))
    return tuple(np.median(times, axis=0))


def timed(function: Callable[[], list]) -> tuple[float, list]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


@click.command(help=__doc__)
@click.option("--batches", "count", type=click.IntRange(min=1), default=24, show_default=True)
@click.option("--passes", type=click.IntRange(min=1), default=3, show_default=True)
def main(count: int, passes: int) -> None:
    rng = np.random.default_rng(1)
    batches = [{"x": rng.standard_normal((LENGTH, WIDTH), np.float32), "offsets": [0, LENGTH]} for _ in range(count)]
    cpu, accelerator = parts(build(8), batches[0])
    model, ratios = build(max(1, round(8 * accelerator / cpu))), []
    for _ in range(passes):
        in_turn, expected = timed(lambda: [model(**batch) for batch in batches])
        at_once, found = timed(lambda: list(model.stream(batches)))
        np.testing.assert_array_equal(found, expected)
        ratios.append(in_turn / at_once)
    cpu, accelerator = parts(model, batches[0])
    click.echo(f"A batch: {cpu * 1e3:.0f} ms on the CPU, {accelerator * 1e3:.0f} ms in the simulator.")
    click.echo(f"The stream has {statistics.median(ratios):.2f}× the throughput, in wall time against the simulator.")


if __name__ == "__main__":
    main()
