"""A model with its linear layers on the simulated array."""

import threading

import numpy as np
import pytest
from graphs import encoder, model_bundle, offsets_of

import ragtune
from ragtune.runtime.executors.fpga.driver import FpgaDevice
from tuner.graph.builder import Builder
from tuner.graph.compiler import compile_graph
from tuner.graph.evaluate import evaluate
from tuner.graph.ir import TOKENS, TensorType
from tuner.graph.passes import run_passes

GRAPH = encoder()


def batch(lengths, seed=0):
    return {"input_ids": np.random.default_rng(seed).integers(0, 50, sum(lengths)), "offsets": offsets_of(lengths)}


@pytest.fixture(scope="module")
def model():
    return ragtune.load(model_bundle(GRAPH, "int8", calibration=batch([40] * 10, 9), accelerator="fpga"))


def test_linear_layers_go_to_the_accelerator_and_the_rest_stays():
    seen, given = {}, batch([5, 9])
    compiled = compile_graph(GRAPH, "int8", seen.__setitem__, accelerator="fpga")
    assert [len(node.attrs["matches"]) for node in seen["partition"].nodes if node.op == "accelerator"] == [1, 1, 2] * 2
    assert [(call.label, call.accelerator) for call in compiled.steps.calls[1:8]] == [
        ("linear+add", "fpga"),
        ("slice+slice+slice+attention", None),
        ("linear+add", "fpga"),
        ("add+layer_norm", None),
        ("linear+add+gelu", "fpga"),
        ("linear+add", "fpga"),
        ("add+layer_norm", None),
    ]
    expected = evaluate(run_passes(GRAPH), given, given["offsets"])
    for name, values in evaluate(seen["plan_memory"], given, given["offsets"]).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-9)


@pytest.mark.parametrize("lengths", [[7, 0, 33, 1], [0], []])
def test_the_model_stays_close_to_float32_on_one_simulated_device(model, lengths):
    given, (device,) = batch(lengths), model.accelerators
    expected, before = evaluate(GRAPH, given, given["offsets"]), device.cycles
    for name, found in zip(model.outputs, model(**given, output=model.outputs), strict=True):
        assert found.shape == expected[name].shape
        assert np.linalg.norm(found - expected[name]) <= 0.05 * np.linalg.norm(expected[name])
    assert device.transport.timing == "simulated" and (device.cycles > before) == any(lengths)


def test_a_profile_gives_the_accelerators_cycles_at_its_clock(model):
    (device,), before = model.accelerators, model.accelerators[0].cycles
    seconds = model.profile(**batch([9]))
    offloaded = sum(each for each, call in zip(seconds, model.steps.calls, strict=True) if call.accelerator)
    assert offloaded == pytest.approx((device.cycles - before) / 100e6)


def test_a_stream_has_two_batches_under_way_and_keeps_their_order(model, monkeypatch):
    batches = [batch([count, 3], count) for count in (30, 2, 17, 5)]
    expected = [model(**each) for each in batches]
    meeting, compute = threading.Barrier(2, timeout=30), FpgaDevice.compute

    def meet(*arguments):
        meeting.wait()
        return compute(*arguments)

    monkeypatch.setattr(FpgaDevice, "compute", meet)
    for found, wanted in zip(model.stream(batches), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_model_may_be_all_accelerator_and_need_no_calibration():
    b, rng = Builder(), np.random.default_rng(0)
    x, weight = rng.standard_normal((9, 32), np.float32), rng.standard_normal((32, 32))
    graph = b.finish({"out": b.add("linear", b.input("x", TensorType((TOKENS, 32))), b.constant(weight))})
    found = ragtune.load(model_bundle(graph, "int8", accelerator="fpga"), device="fpga")(x=x, offsets=[0, 9])
    assert np.linalg.norm(found - x @ weight.T) < 0.03 * np.linalg.norm(found)


def test_what_the_accelerator_cannot_take_is_refused():
    b = Builder()
    graph = b.finish({"out": b.add("exp", b.input("x", TensorType((TOKENS, 32))))})
    with pytest.raises(ragtune.InputError, match="nothing in this model runs on the fpga"):
        compile_graph(graph, "int8", accelerator="fpga")
    with pytest.raises(ragtune.InputError, match="computes in int8"):
        compile_graph(GRAPH, accelerator="fpga")
    with pytest.raises(ragtune.InputError, match="tuned for no accelerator, so it does not run on fpga"):
        ragtune.load(model_bundle(graph), device="fpga")
