"""Whole models on a GPU. Without one, OpenCL runs on PoCL, and CUDA in Triton's interpreter."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gpus
import numpy as np
import pytest
from graphs import decoder, encoder, model_bundle, offsets_of

from ragtune import BundleError, InputError, load
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.executors.gpu.plan import Compiled
from ragtune.runtime.executors.gpu.sequence import rounded_up
from ragtune.runtime.model_inputs import prepare
from tuner.backends import get_backend
from tuner.backends.gpu.cuda.source import generate
from tuner.graph.evaluate import evaluate

full = functools.partial(pytest.param, marks=pytest.mark.full)
GRAPHS = {"encoder": encoder, "relative": functools.partial(encoder, relative=True), "decoder": decoder}


@functools.cache
def built(name, backend, precision="float32"):
    graph, storage = GRAPHS[name](), None if precision == "float32" else "bfloat16"
    return graph, model_bundle(graph, precision, build=functools.partial(gpus.bundle, backend=backend), storage=storage)


def batch(graph, lengths, seed=0):
    offsets, rng = offsets_of(lengths), np.random.default_rng(seed)
    return {name: rng.integers(0, 2 if "type" in name else 50, offsets[-1]) for name in graph.inputs}, offsets


def assert_right(model, graph, lengths, tolerance=1e-4, seed=0):
    inputs, offsets = batch(graph, lengths, seed)
    expected = evaluate(graph, inputs, offsets)
    for name, found in zip(model.outputs, model(**inputs, offsets=offsets, output=model.outputs), strict=True):
        assert found.shape == expected[name].shape
        np.testing.assert_allclose(found, expected[name], atol=tolerance * np.abs(expected[name]).max(initial=1e-30))


@pytest.mark.parametrize(
    ("name", "backend", "precision"),
    [
        ("encoder", "cuda", "float32"),
        ("encoder", "cuda", "bfloat16"),
        ("decoder", "cuda", "int8"),
        full("decoder", "cuda", "float32"),
        full("relative", "cuda", "float32"),
        full("encoder", "opencl", "bfloat16"),
        full("decoder", "opencl", "float32"),
    ],
)
def test_batches_of_one_rounded_size_share_their_launches_and_stay_right(name, backend, precision):
    graph, bundle = built(name, backend, precision)
    model, tolerance = load(bundle, device=gpus.DEVICES[backend]), 1e-4 if precision == "float32" else 0.05
    for seed, lengths in enumerate([[20, 30, 9], [1, 0, 7], [3, 9, 2], [], [0], [38, 35], [5, 5, 5]]):
        assert_right(model, graph, lengths, tolerance, seed)
    narrow = [value for value in model.steps.values.values() if value.rows == "T" and value.dtype == "bfloat16"]
    assert bool(narrow) == (precision != "float32")


def test_a_batch_that_is_too_large_for_the_device_goes_through_in_parts():
    graph, bundle = built("encoder", "cuda")
    model = load(bundle, device=gpus.DEVICES["cuda"])
    model.sequence._most_rows = 20
    assert_right(model, graph, [9, 0, 8, 33, 4])


@pytest.mark.full
def test_one_model_serves_many_threads():
    graph, bundle = built("encoder", "cuda")
    model = load(bundle, device=gpus.DEVICES["cuda"])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: assert_right(model, graph, [n, 30 - n], seed=n), range(6)))


def test_a_model_says_which_device_it_is_for():
    _, bundle = built("encoder", "cuda")
    with pytest.raises(BundleError, match="load it with device='cuda:0'"):
        load(bundle)
    with pytest.raises(InputError, match="threads is for the CPU"):
        load(bundle, threads=2, device=gpus.DEVICES["cuda"])


def test_rounding_up_wastes_little_and_leaves_few_sizes():
    sizes = {count: rounded_up(count, 64) for count in range(1, 70_000, 7)}
    assert all(count <= size <= max(count + 63, count * 17 / 16) for count, size in sizes.items())
    assert len(set(sizes.values())) < 128


def test_the_stand_in_sees_one_graph_one_prelude_and_no_copy_between_kernels():
    def build(op):
        backend, here = get_backend("cuda"), get_executor("cuda").target(gpus.behind_cupy())
        space = backend.space(op, here, 1)
        schedule = space.adapt(space.default.changed({"longest_first": True})) or space.default
        image = generate(backend.plan(op, schedule, here))
        compiled = {each.kernel: Compiled(each.kernel.encode(), "") for each in image.plan.launches}
        return backend.packaged(op, schedule, here, replace(image, compiled=compiled), {})

    def asked(layers):
        graph = encoder(layers)
        model, (inputs, offsets), logs = load(model_bundle(graph, build=build), device="cuda"), batch(graph, [9, 4]), []
        for _ in range(3):
            gpus.cupy().log.clear()
            model(**inputs, offsets=offsets)
            logs.append([what for what, _ in gpus.cupy().log])
        return logs[0].count("launch") - len(model.steps.calls_for([model.steps.outputs[model.outputs[0]]])), logs[2]

    (preludes, steady), (with_more_layers, _) = asked(1), asked(3)
    assert preludes == with_more_layers > 0
    assert [what for what in steady if what != "upload"] == ["graph", "download"]


@pytest.mark.parametrize("backend", ["cuda", full("opencl")])
def test_a_size_that_has_run_before_can_be_timed(backend):
    graph, bundle = built("encoder", backend, "bfloat16")
    model = load(bundle, device=gpus.DEVICES[backend])
    for lengths in ([3, 9], [0], [2, 8]):
        inputs, offsets = batch(graph, lengths)
        ready = prepare(model.steps, inputs | {"offsets": offsets})
        for _ in range(2):
            assert model.sequence.timer([model.steps.outputs[model.outputs[0]]], *ready)() > 0
