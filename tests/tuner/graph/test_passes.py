import numpy as np
import pytest
from graphs import assert_runs_right, encoder, offsets_of

from ragtune import InputError
from tuner.graph import passes, registry
from tuner.graph.builder import Builder, rewrite
from tuner.graph.compiler import compile_graph
from tuner.graph.drawing import as_dot, as_text
from tuner.graph.evaluate import evaluate
from tuner.graph.ir import SEGMENTS, TOKENS, Graph, Node, TensorType
from tuner.graph.ops.elementwise import elementwise
from tuner.graph.passes import graph_pass, run_passes

OFFSETS = offsets_of([4, 0, 1, 9])
IDS = {"input_ids": np.random.default_rng(0).integers(0, 50, 14)}
X = {"x": np.random.default_rng(0).standard_normal((14, 6), np.float32)}
ROWS = TensorType((TOKENS, 6))


def test_no_pass_changes_a_value():
    graph, seen = encoder(relative=True), []
    expected = evaluate(graph, IDS, OFFSETS)

    def compare(name, rewritten):
        seen.append(name)
        for output, values in evaluate(rewritten, IDS, OFFSETS).items():
            np.testing.assert_allclose(values, expected[output], atol=1e-6, err_msg=name)

    run_passes(graph, compare)
    assert {"infer_types", "remove_padding", "fold_constants", "prune", "fuse", "plan_memory"} <= set(seen)


def test_types_carry_the_ragged_dimension():
    nodes = (Node("y", "reduce", ("x",), {"how": "max"}), Node("z", "pool", ("y",), {"how": "sum"}))
    types = run_passes(Graph({"x": ROWS}, {}, nodes, "z", ("z",)), until="infer_types").types
    assert (types["y"], types["z"]) == (TensorType((TOKENS, 1)), TensorType((SEGMENTS, 1)))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Node("y", "convolve", ("x",), origin="/stem/Conv"), "'/stem/Conv' \\(convolve\\).*not supported"),
        (Node("y", "add", ("x", "w")), r"float32\[T, 6\] and float32\[4, 5\] do not broadcast"),
        (Node("y", "linear", ("x", "w")), "cannot be multiplied"),
        (Node("y", "slice", ("x",), {"axis": 0, "start": 0, "stop": 1}), "not one of the fixed axes"),
        (Node("y", "exp", ("z",)), "reads z, which nothing before it gives"),
    ],
)
def test_a_bad_node_is_named(node, message):
    with pytest.raises(InputError, match=message):
        compile_graph(Graph({"x": ROWS}, {"w": np.ones((4, 5), np.float32)}, (node,), "y", ("y",)))


def test_constants_are_folded_weights_laid_out_and_the_unused_pruned():
    b = Builder()
    x = b.input("x", ROWS)
    halves = b.add("tuple", b.constant(np.full((6, 2), 3.0)), b.constant(np.full((6, 3), 4.0)))
    weight = b.add("multiply", b.add("concatenate", halves, axis=1), b.add("sqrt", b.constant(4.0)))
    b.add("add", x, b.constant(np.ones(6), "unused"))
    compiled = compile_graph(b.finish({"out": b.add("multiply", b.add("matmul", x, weight), b.constant(1.0))}))
    assert [call.label for call in compiled.steps.calls] == ["linear"]
    (folded,) = compiled.parameters.values()
    np.testing.assert_array_equal(folded, np.repeat([[6.0], [6.0], [8.0], [8.0], [8.0]], 6, axis=1))


def test_buffers_are_reused_but_never_while_their_tensor_is_needed():
    shallow, deep = (compile_graph(encoder(layers=layers)).steps for layers in (2, 8))
    assert len({value.slot for value in deep.values.values()}) == len({value.slot for value in shallow.values.values()})
    holder = {}
    for call in deep.calls:
        holder[deep.values[call.output].slot] = call.output
        for name in call.inputs.values():
            assert holder.get(deep.values[name].slot, name) == name
    assert set(deep.outputs.values()) <= set(holder.values())


def test_only_products_take_a_cheaper_precision():
    compiled = compile_graph(encoder(), "int8")
    found = {call.label.split("+")[0]: compiled.kernels[call.kernel].precision for call in compiled.steps.calls}
    assert (found["linear"], found["slice"], found["pool"]) == ("int8", "bfloat16", "float32")


def test_an_operator_and_a_pass_can_be_added_from_outside(monkeypatch):
    passes.all_passes()
    registry.find("add", "infer")
    monkeypatch.setattr(registry, "_ATTRIBUTES", dict(registry._ATTRIBUTES))
    monkeypatch.setattr(passes, "_PASSES", dict(passes._PASSES))
    elementwise("softsign", "{0} / (1 + abs({0}))", lambda x: x / (1 + np.abs(x)))

    @graph_pass(45)
    def drop_double_negatives(graph):
        def drop(builder, node):
            inner = builder.nodes.get(node.inputs[0])
            return inner.inputs[0] if inner and inner.op == node.op == "negative" else None

        return rewrite(graph, drop)

    b = Builder()
    graph = b.finish({"out": b.add("softsign", b.add("negative", b.add("negative", b.input("x", ROWS))))})
    assert [call.label for call in assert_runs_right(graph, X, OFFSETS).steps.calls] == ["softsign"]


def test_drawings_show_kernels_and_keep_names_as_text():
    b = Builder()
    graph = run_passes(b.finish({'a"];\\': b.add("exp", b.add("abs", b.input("x", ROWS)))}))
    assert "exp: float32[T, 6] = kernel(x)  # buffer 0\n    abs: float32[T, 6] = abs(x)" in as_text(graph)
    assert '1 [label="abs+exp\\nfloat32[T, 6]"];\n  0 -> 1;' in as_dot(graph)
    assert 'label="a\\"];\\\\\\n' in as_dot(graph)
