"""Fusion, by the number of kernels and by value."""

import cpus
import ml_dtypes
import numpy as np
import pytest
from graphs import assert_runs_right, decoder, encoder, offsets_of

from ragtune import InputError, load
from tuner.graph import blocks
from tuner.graph.builder import Builder
from tuner.graph.compiler import compile_graph
from tuner.graph.drawing import label_of
from tuner.graph.evaluate import evaluate
from tuner.graph.ir import TOKENS, TensorType, TupleType
from tuner.graph.passes import run_passes
from tuner.graph.passes.fusion import FUSIONS, fuse_as
from tuner.graph.writer import ExpressionWriter

OFFSETS = offsets_of([3, 0, 18])
RNG = np.random.default_rng(0)


def rows(width):
    return TensorType((TOKENS, width))


def values(width):
    return RNG.standard_normal((OFFSETS[-1], width), np.float32)


def labels(graph):
    return [call.label for call in compile_graph(graph).steps.calls]


def test_an_intermediate_tuple_fuses_with_its_producers_into_its_consumer():
    b = Builder()
    x, y = b.input("x", rows(20)), b.input("y", rows(7))
    parts = b.add("tuple", b.add("exp", x), b.add("add", b.add("tanh", y), b.constant(2.0)), b.add("negative", x))
    graph = b.finish({"out": b.add("relu", b.add("concatenate", parts, axis=-1))})
    assert labels(graph) == ["exp+tanh+add+negative+concatenate+relu"]
    assert_runs_right(graph, {"x": values(20), "y": values(7)}, OFFSETS)


def test_a_tuple_that_is_the_result_is_no_kernel_and_copies_nothing():
    b = Builder()
    x = b.input("x", rows(20))
    inner = b.add("tuple", b.add("tanh", b.add("abs", x)), x)
    graph = b.finish_with(b.add("tuple", b.add("exp", x), inner), ["first", "second", "same"])
    assert sorted(labels(graph)) == ["abs+tanh", "exp"]
    assert_runs_right(graph, {"x": values(20)}, OFFSETS)


def test_a_tuple_that_is_both_returned_and_read_reaches_the_kernel_as_flat_tensors():
    b = Builder()
    x = b.input("x", rows(20))
    pair = b.add("tuple", b.add("exp", x), b.add("abs", x))
    graph = b.finish_with(b.add("tuple", pair, b.add("concatenate", pair, axis=1)), ["exp", "abs", "both"])
    calls = compile_graph(graph).steps.calls
    assert [call.label for call in calls] == ["exp", "abs", "concatenate"]
    assert set(calls[2].inputs.values()) == {calls[0].output, calls[1].output}
    assert_runs_right(graph, {"x": values(20)}, OFFSETS)


def test_nested_tuple_parameters_are_flattened():
    b = Builder()
    given = b.input("p", TupleType((rows(4), TupleType((rows(3), rows(5))))))
    inner = b.add("concatenate", b.add("item", given, index=1), axis=1)
    graph = b.finish({"out": b.add("concatenate", b.add("tuple", inner, b.add("item", given, index=0)), axis=1)})
    (call,) = compile_graph(graph).steps.calls
    assert sorted(call.inputs.values()) == ["p.0", "p.1.0", "p.1.1"]
    first, second, third = values(4), values(3), values(5)
    model = assert_runs_right(graph, {"p": (first, (second, third))}, OFFSETS)
    flat = model(**{"p.0": first, "p.1.0": second, "p.1.1": third}, offsets=OFFSETS)
    np.testing.assert_array_equal(flat, np.hstack([second, third, first]))


def test_a_result_may_name_one_tensor_twice():
    b = Builder()
    x = b.add("exp", b.input("x", rows(20)))
    graph = b.finish({"a": x, "b": x})
    assert labels(graph) == ["exp"]
    assert_runs_right(graph, {"x": values(20)}, OFFSETS)


def test_a_result_that_is_the_input_twice_needs_no_kernel():
    b = Builder()
    x = b.input("x", rows(20))
    graph = b.finish({"a": x, "b": x})
    assert labels(graph) == []
    assert_runs_right(graph, {"x": values(20)}, OFFSETS)


def test_a_tensor_concatenated_with_itself_is_computed_in_one_kernel():
    b = Builder()
    x = b.add("exp", b.input("x", rows(5)))
    graph = b.finish({"out": b.add("concatenate", b.add("tuple", x, x), axis=1)})
    assert labels(graph) == ["exp+concatenate"]
    assert_runs_right(graph, {"x": values(5)}, OFFSETS)


def test_a_layer_is_seven_kernels_that_every_layer_shares():
    compiled = compile_graph(encoder(layers=3))
    layer = [
        "linear+add",
        "slice+slice+slice+attention",
        "linear",
        "add+add+layer_norm",
        "linear+add+gelu",
        "linear",
        "add+add+layer_norm",
    ]
    assert [call.label for call in compiled.steps.calls[1:]] == [*layer * 3, "pool"]
    assert len(compiled.kernels) == 8


def test_two_products_never_share_a_kernel_and_arithmetic_does_not_fuse_into_one():
    b = Builder()
    x = b.add("exp", b.input("x", rows(8)))
    gate, value = (b.add("linear", each, b.constant(RNG.standard_normal((6, 8)))) for each in (x, "x"))
    assert labels(b.finish({"out": b.add("multiply", b.add("silu", gate), value)})) == [
        "exp",
        "linear",
        "linear+silu+multiply",
    ]


def test_a_chain_longer_than_one_expression_is_cut():
    b = Builder()
    x = b.input("x", rows(3))
    for _ in range(40):
        x = b.add("negative", x)
    graph = b.finish({"out": x})
    assert [label.count("negative") for label in labels(graph)] == [8, 32]
    assert_runs_right(graph, {"x": values(3)}, OFFSETS)


def test_a_node_too_large_for_any_kernel_is_named():
    b = Builder()
    parts = b.add("tuple", *(b.input(f"x{number}", rows(2)) for number in range(17)))
    b.origin = "/head/Concat"
    with pytest.raises(InputError, match=r"/head/Concat.*too large.*16"):
        compile_graph(b.finish({"out": b.add("concatenate", parts, axis=1)}))


def fused_as(graph, fusion):
    return fuse_as(run_passes(graph, until="prune"), fusion)


def kernels_of(graph, fusion):
    return [label_of(node) for node in fused_as(graph, fusion).nodes if node.op == "kernel"]


def test_a_product_may_take_the_norm_after_it():
    layer = ["linear+add", "slice+slice+slice+attention", "linear+add+add+layer_norm", "linear+add+gelu"]
    assert kernels_of(encoder(layers=1), "norm_after")[1:] == [*layer, "linear+add+add+layer_norm", "pool"]


def test_a_product_may_take_the_norm_before_it_unless_something_else_reads_that():
    found = kernels_of(decoder(layers=1, pool="mean", window=(3, 3)), "norm_before")
    assert found[:4] == ["gather", "sinusoid", "sinusoid", "rms_norm+linear"]
    assert found[4:7] == [
        "slice+slice+slice+rotary+rotary+attention",
        "linear+add",
        "rms_norm+linear+slice+slice+silu+multiply",
    ]
    assert kernels_of(encoder(), "norm_before") == kernels_of(encoder(), "epilogues")


def test_keys_that_every_query_sees_are_rotated_once_and_a_slice_is_never_copied():
    assert labels(decoder(layers=1, pool="mean"))[5:7] == ["slice+rotary", "slice+slice+rotary+attention"]
    b = Builder()
    part = b.add("slice", b.input("x", rows(8)), axis=1, start=2, stop=6)
    assert labels(b.finish({"a": b.add("exp", part), "b": b.add("abs", part)})) == ["slice+exp", "slice+abs"]


def test_an_unknown_fusion_is_refused():
    with pytest.raises(InputError, match="one of epilogues, norm_after, norm_before, not all"):
        fused_as(encoder(), "all")


@pytest.mark.parametrize("fusion", FUSIONS[1:])
def test_a_product_with_a_norm_reads_and_writes_bfloat16(fusion):
    b, weight = Builder(), RNG.uniform(0.5, 1.5, 24)
    x = b.input("x", rows(24))
    y = blocks.layer_norm(b, x, weight, None, 0.1) if fusion == "norm_before" else x
    y = b.add("add", b.add("linear", y, b.constant(RNG.standard_normal((24, 24)))), x)
    graph = b.finish({"out": blocks.rms_norm(b, y, weight, 0.1) if fusion == "norm_after" else y})
    kernel, _ = fused_as(graph, fusion).nodes
    writer, given = ExpressionWriter(kernel.attrs["body"], frozenset({x, kernel.name})), values(24)
    arrays = {**graph.parameters, x: given.astype(ml_dtypes.bfloat16)}
    arguments = {name: arrays[value] for name, value in writer.arguments.items()}
    (found,) = load(cpus.bundle(writer.operator()))(**arguments, offsets=OFFSETS)
    assert found.dtype == ml_dtypes.bfloat16
    expected = evaluate(graph, {x: arrays[x]}, OFFSETS)["out"]
    np.testing.assert_allclose(found.astype(np.float32), expected, rtol=2**-8, atol=1e-5)
