import random

import numpy as np
import pytest
from graphs import offsets_of

from tuner.graph.builder import Builder
from tuner.graph.evaluate import evaluate
from tuner.graph.ir import TOKENS, TensorType, prune
from tuner.graph.partition import ChainPattern, partition

CHAINS = [ChainPattern(("linear",)), ChainPattern(("linear", "relu")), ChainPattern(("add",))]
X = {"x": np.random.default_rng(0).standard_normal((5, 4))}


def start():
    b = Builder()
    return b, b.input("x", TensorType((TOKENS, 4)))


def linear(b, x):
    return b.add("linear", x, b.constant(np.random.default_rng(len(b.types)).standard_normal((4, 4))))


def regions(graph, chains=CHAINS):
    """The operators in each accelerator node, and those left on the CPU. The values must not change."""
    cut, known = partition(graph, chains), {"x", *graph.parameters}
    for node in cut.nodes:
        assert known >= set(node.inputs)
        known.add(node.name)
    expected = evaluate(graph, X, offsets_of([5]))
    for name, values in evaluate(cut, X, offsets_of([5])).items():
        np.testing.assert_array_equal(values, expected[name])
    bodies = [node.attrs["body"] for node in cut.nodes if node.op == "accelerator"]
    left = [node.op for node in cut.nodes if node.op not in ("accelerator", "item", "tuple")]
    return [[node.op for node in body.nodes[:-1]] for body in bodies], left


def test_a_run_of_matches_is_one_node_and_the_rest_stays():
    b, x = start()
    out = b.add("relu", b.add("tanh", linear(b, b.add("relu", linear(b, b.add("exp", x))))))
    assert regions(b.finish({"out": out})) == ([["linear", "relu", "linear"]], ["exp", "tanh", "relu"])


def test_branches_that_meet_again_are_one_node():
    b, x = start()
    stem = linear(b, x)
    graph = b.finish({"out": b.add("add", linear(b, stem), b.add("relu", linear(b, stem)))})
    assert regions(graph) == ([["linear", "linear", "linear", "relu", "add"]], [])


def test_branches_from_one_tensor_are_one_node_with_two_results():
    b, x = start()
    assert regions(b.finish({"out": b.add("multiply", linear(b, x), linear(b, x))})) == ([["linear"] * 2], ["multiply"])


def test_a_path_through_the_cpu_keeps_two_matches_apart():
    b, x = start()
    stem = linear(b, x)
    graph = b.finish({"out": b.add("add", stem, b.add("tanh", stem))})
    assert regions(graph) == ([["linear"], ["add"]], ["tanh"])


def test_a_value_that_is_needed_elsewhere_ends_a_chain():
    b, x = start()
    stem = linear(b, x)
    assert regions(b.finish({"stem": stem, "out": b.add("relu", stem)})) == ([["linear"]], ["relu"])


def test_a_back_end_may_turn_a_match_down():
    b, x = start()
    graph = b.finish({"out": linear(b, linear(b, x))})
    assert regions(graph, [ChainPattern(("linear",), lambda graph, match: match[0].inputs[0] == "x")]) == (
        [["linear"]],
        ["linear"],
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_keeps_its_values_and_loses_every_match(seed):
    rng, (b, x) = random.Random(seed), start()
    pool = [x]
    for _ in range(16):
        one, other = rng.choice(pool[-4:]), rng.choice(pool)
        op = rng.choice(["linear", "linear", "add", "relu", "tanh", "maximum"])
        pool.append(linear(b, one) if op == "linear" else b.add(op, one, *[other] * (op in ("add", "maximum"))))
    found, left = regions(prune(b.finish({"a": pool[-1], "b": pool[-2], "c": rng.choice(pool)})))
    assert found and not {"linear", "add"} & set(left)
