"""Joined projections, and the last layer of a model that pools one token."""

import ml_dtypes
import numpy as np
import pytest
from graphs import assert_runs_right, decoder, encoder, offsets_of

from tuner.graph.builder import Builder, rewrite
from tuner.graph.compiler import compile_graph
from tuner.graph.evaluate import evaluate
from tuner.graph.ir import TOKENS, TensorType
from tuner.graph.passes import run_passes

OFFSETS = offsets_of([0, 9, 1, 0, 30])
IDS = {"input_ids": np.random.default_rng(0).integers(2, 50, OFFSETS[-1])}


def pooled(graph, *hows):
    def pool(builder, node):
        if node.op != "pool":
            return None
        parts = [builder.add("pool", *node.inputs, how=how) for how in hows]
        return builder.add("concatenate", builder.add("tuple", *parts), axis=1)

    return rewrite(graph, pool)


def at_last_even_id(graph):
    def pool(builder, node):
        if node.op != "pool":
            return None
        marks = builder.add("gather", builder.constant(1.0 - np.arange(50)[:, None] % 2), "input_ids")
        return builder.add("pool", *node.inputs, builder.add("last_marked", marks), how="at")

    return rewrite(graph, pool)


def products(graph, output):
    """The rows and widths of the products with weights that an output needs."""
    needing = graph.outputs_needing()
    return [graph.types[n.name].shape for n in graph.nodes if n.op == "linear" and output in needing[n.name]]


def rewritten(graph):
    """After the passes that change what is computed, which must change no value."""
    result, expected = run_passes(graph, until="prune"), evaluate(graph, IDS, OFFSETS)
    for name, values in evaluate(result, IDS, OFFSETS).items():
        np.testing.assert_allclose(values, expected[name], rtol=0, atol=1e-9, err_msg=name)
    return result


LAYER = [("T", 64), ("T", 32), ("T", 96), ("T", 32)]
ONE_ROW = [("B", 32), ("T", 32), ("B", 32), ("B", 96), ("B", 32)]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("norms", [False, True])
def test_projections_are_joined_across_rotations_norms_groups_and_gates(fused, norms):
    graph = rewritten(decoder(pool="mean", fused=fused, norms=norms))
    assert products(graph, "sentence_embedding") == LAYER * 2


@pytest.mark.parametrize("pool", ["first", "last"])
@pytest.mark.parametrize("options", [{"causal": True}, {"fused": True, "norms": True, "window": (4, 2)}])
def test_the_last_layer_computes_keys_and_values_and_one_row_from_the_same_weights(pool, options):
    original = decoder(pool=pool, **options)
    graph = rewritten(original)
    assert sorted(products(graph, "sentence_embedding")) == sorted(LAYER + ONE_ROW)
    assert {rows for rows, _ in products(graph, "last_hidden_state")} == {"T"}
    weights = [sum(each.size for each in g.parameters.values() if each.ndim == 2) for g in (graph, original)]
    assert weights[0] == weights[1]
    assert not evaluate(graph, IDS, OFFSETS)["sentence_embedding"][[0, 3]].any()


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"fused": True, "norms": True, "window": (4, 2)}])
def test_so_it_does_where_the_ids_say_which_token_is_pooled(options):
    graph = rewritten(at_last_even_id(decoder(**options)))
    assert sorted(products(graph, "sentence_embedding")) == sorted(LAYER + ONE_ROW)


def test_biases_and_a_bias_by_distance_follow_the_pooled_rows():
    graph = rewritten(pooled(encoder(relative=True), "first", "last"))
    assert [shape for shape in products(graph, "sentence_embedding") if shape[0] == "T"][4:] == []
    assert compile_graph(graph).steps.max_length == 38


def test_one_query_needs_no_keys_or_values_where_they_are_plain_projections():
    graph = rewritten(pooled(encoder(layers=1), "first"))
    assert {rows for rows, _ in products(graph, "sentence_embedding")} == {"B"}


@pytest.mark.full
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
def test_that_compiles(precision, tolerance):
    graph = pooled(encoder(layers=1, relative=True), "last")
    assert_runs_right(graph, IDS, OFFSETS, tolerance=tolerance, precision=precision)


def test_nothing_is_computed_twice_for_an_output_that_needs_every_token_too():
    graph = rewritten(pooled(decoder(), "first", "mean"))
    assert products(graph, "sentence_embedding") == LAYER * 2


@pytest.mark.full
@pytest.mark.parametrize("pooling", [lambda graph: graph, at_last_even_id], ids=["last", "at"])
def test_the_pooled_rows_compile(pooling):
    graph = pooling(decoder(layers=1, fused=True, norms=True, causal=True, window=(6, 0)))
    assert_runs_right(graph, IDS, OFFSETS)


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, {"causal": True}])
def test_a_place_holds_in_every_chunk_of_a_large_batch(options):
    offsets = offsets_of([300, 1, 0, 500, 77, 410])
    ids = np.random.default_rng(1).integers(2, 50, offsets[-1])
    ids[offsets[4] - 200 : offsets[5]] = 7  # A long end with no mark, and then a sequence with none.
    assert_runs_right(at_last_even_id(decoder(layers=1, **options)), {"input_ids": ids}, offsets)


@pytest.mark.parametrize(("other", "joined"), [(ml_dtypes.bfloat16, "bfloat16"), (np.float16, "float32")])
def test_joined_weights_keep_their_type_if_they_share_one(other, joined):
    b = Builder()
    x = b.input("x", TensorType((TOKENS, 4)))
    gate, up = (b.add("linear", x, b.constant(np.ones((3, 4), dtype))) for dtype in (ml_dtypes.bfloat16, other))
    graph = run_passes(b.finish({"y": b.add("multiply", b.add("silu", gate), up)}), until="prune")
    assert [(each.shape, each.dtype.name) for each in graph.parameters.values()] == [((6, 4), joined)]
