"""Small padded graphs, against ONNX Runtime on a padded batch that has rubbish in its padding."""

import numpy as np
import onnxruntime
import pytest
from graphs import assert_runs_right, encoder, offsets_of
from onnx import TensorProto, helper
from padded import HEADS, VOCABULARY, WIDTH, Padded, write_onnx

from ragtune.errors import InputError
from tuner.graph.evaluate import evaluate
from tuner.graph.frontends import import_model
from tuner.graph.passes.padding import remove_padding

LENGTHS, PADDED = np.array([9, 1, 13, 2]), 15
REAL = np.arange(PADDED) < LENGTHS[:, None]
X = np.random.default_rng(1).normal(size=(len(LENGTHS), PADDED, WIDTH)).astype(np.float32)


def written(tmp_path, build, **options):
    m = Padded(**options)
    return m.save(tmp_path / "model.onnx", y=build(m, m.input("x", "float32", WIDTH), m.input("mask", "int64")))


def run(path, **feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options).run(None, feeds)[0]


def assert_same(path, packed=None, **feeds):
    """Returns the packed graph."""
    graph = remove_padding(import_model(path).graph)
    expected = run(path, **(feeds or {"x": X, "mask": REAL.astype(np.int64)}))
    (found,) = evaluate(graph, packed or {"x": X[REAL]}, offsets_of(LENGTHS)).values()
    expected = expected[REAL] if expected.shape[:2] == REAL.shape else expected
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=2e-5)
    return graph


def real(m, mask):
    return m.floats(m.Unsqueeze(mask, [2]))


def hidden_keys(m, mask):
    return m.Equal(m.Unsqueeze(mask, [1, 2]), 0)


def distance(m, x):
    return m.Sub(m.Unsqueeze(m.positions(x), [1]), m.positions(x))


def attention(extra=lambda m, x, scores: scores, after=lambda m, mask, weights: weights):
    def build(m, x, mask):
        return m.attention(x, lambda s: m.Add(extra(m, x, s), m.key_mask(mask)), lambda w: after(m, mask, w))

    return build


def length(m, mask):
    return m.ReduceSum(m.floats(mask), [1])


def heads(m, x):
    return m.Reshape(x, [0, 0, 4, 4])


def one_key_head(m, x, mask):
    q, k, v = m.Reshape(m.dense(x), [0, 0, 4, 4]), m.dense(x, 4), m.dense(x, 6)
    scores = m.Add(m.Einsum(k, q, equation="bkd,bqhd->bhqk"), m.key_mask(mask))
    return m.Einsum(v, m.Softmax(scores), equation="bke,bhqk->bqeh")


def keys_first(m, x, mask):
    scores = m.MatMul(m.dense(x), m.Transpose(m.dense(x), perm=[0, 2, 1]))
    weights = m.Softmax(m.Add(scores, m.Log(real(m, mask))), axis=1)
    return m.MatMul(m.Transpose(weights, perm=[0, 2, 1]), x)


def branches(m, x, mask):
    def branch(op):
        result = helper.make_tensor_value_info(op, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op, [x], [op])], op, [], [result])

    is_wide = m.Equal(m.Gather(m.Shape(x), 2), WIDTH)
    return m.If(is_wide, then_branch=branch("Tanh"), else_branch=branch("Floor"))


SLOPES = np.array([0.5, 0.125]).reshape(HEADS, 1, 1)
ACCEPTED = {
    "added mask": attention(),
    "filled mask": lambda m, x, mask: m.attention(x, lambda s: m.Where(hidden_keys(m, mask), -np.inf, s)),
    "multiplied mask": lambda m, x, mask: m.attention(
        x, lambda s: m.Add(m.Mul(s, m.floats(m.Unsqueeze(mask, [1, 2]))), m.key_mask(mask))
    ),
    "floor under scores": lambda m, x, mask: m.attention(x, lambda s: m.Max(m.Add(s, m.key_mask(mask)), -3e38)),
    "causal": attention(lambda m, x, s: m.Where(m.Less(distance(m, x), 0), -1e9, s)),
    "window": attention(lambda m, x, s: m.Where(m.Less(m.Abs(distance(m, x)), 11), s, -1e9)),
    "slopes": attention(lambda m, x, s: m.Add(s, m.Mul(m.floats(distance(m, x)), SLOPES))),
    "weights masked again": attention(after=lambda m, mask, w: m.Where(hidden_keys(m, mask), 0.0, w)),
    "one key head": one_key_head,
    "keys first": keys_first,
    "mean": lambda m, x, mask: m.Div(m.ReduceSum(m.Mul(x, real(m, mask)), [1], keepdims=0), length(m, mask)),
    "mean by product": lambda m, x, mask: m.MatMul(m.Unsqueeze(m.Div(m.floats(mask), length(m, mask)), [1]), x),
    "max": lambda m, x, mask: m.ReduceMax(m.Add(x, m.Mul(m.Sub(1.0, real(m, mask)), -1e9)), [1]),
    "min": lambda m, x, mask: m.ReduceMin(m.Where(m.Cast(real(m, mask), to=TensorProto.BOOL), x, np.inf), [1, 2]),
    "first token": lambda m, x, mask: m.Slice(x, [0, 2], [1, 7], [1, 2]),
    "first token beside each": lambda m, x, mask: m.Concat(x, m.Expand(m.Slice(x, [0], [1], [1]), m.Shape(x)), axis=2),
    "constant beside each": lambda m, x, mask: m.Concat(real(m, mask), x, axis=-1),
    "sinusoids": lambda m, x, mask: m.Add(x, m.Sin(m.Mul(m.Unsqueeze(m.floats(m.positions(x)), [1]), m.weight(WIDTH)))),
    "reversed features": lambda m, x, mask: m.Slice(x, [-1], [-99], [2], [-3]),
    "picked features": lambda m, x, mask: m.Gather(x, [[3, 0], [-1, 3]], axis=2),
    "norm of each head": lambda m, x, mask: m.LayerNormalization(heads(m, x), m.weight(4)),
    "softmax over heads": lambda m, x, mask: m.Softmax(heads(m, x), axis=2),
    "gate for each head": lambda m, x, mask: m.Mul(heads(m, x), m.Unsqueeze(m.dense(x, 4), [3])),
    "weights for each head": lambda m, x, mask: m.Einsum(heads(m, x), m.weight(4, 4, 3), equation="bshd,hde->bshe"),
    "flattened tokens": lambda m, x, mask: m.Reshape(
        m.Gemm(m.Flatten(x, axis=2), m.weight(WIDTH, WIDTH), m.weight(WIDTH), alpha=0.5, beta=2.0, transB=1), m.Shape(x)
    ),
    "activations": lambda m, x, mask: m.Sum(
        m.Elu(x, alpha=0.5), m.LeakyRelu(x), m.Softplus(x), m.HardSwish(x), m.HardSigmoid(x), m.Clip(x, None, 0.5)
    ),
    "functions of the standard": lambda m, x, mask: m.Mish(m.LpNormalization(m.Dropout(x), p=1)),
    "batch norm": lambda m, x, mask: m.BatchNormalization(m.Gather(x, 0, axis=1), *np.abs(m.weight(4, WIDTH))),
    "branches": branches,
}
OVER_PADDING = "over padded positions too"
MIXES = "mixes different positions or different sequences"
ONE_TOKEN = "only the first or the last real one"
OPERAND = "depends on the padded length, the batch or the ids"
REFUSED = {
    "no mask": (lambda m, x, mask: m.attention(x), "'softmax'.*no mask hides the padded keys"),
    "mask on queries": (
        lambda m, x, mask: m.attention(x, lambda s: m.Add(s, m.Transpose(m.key_mask(mask), perm=[0, 1, 3, 2]))),
        "'softmax'.*no mask hides the padded keys",
    ),
    "weak mask": (lambda m, x, mask: m.attention(x, lambda s: m.Add(s, m.key_mask(mask, -5.0))), "no mask hides"),
    "scores zeroed": (
        lambda m, x, mask: m.attention(x, lambda s: m.Where(hidden_keys(m, mask), 0.0, s, name="bad")),
        "'bad'.*must become -1000 or less",
    ),
    "another sequence's mask": (
        lambda m, x, mask: m.attention(x, lambda s: m.Add(s, m.key_mask(m.Slice(mask, [0], [1], [0])))),
        "no mask hides",
    ),
    "bias by position, far out": (
        attention(lambda m, x, s: m.Add(s, m.floats(m.Greater(m.positions(x), 300)))),
        "'softmax'.*distance from query to key",
    ),
    "scale by padded length": (
        attention(lambda m, x, s: m.Div(s, m.floats(m.Gather(m.Shape(x), 1)), name="bad")),
        "'bad'.*one number for all batches",
    ),
    "capped scores": (attention(lambda m, x, s: m.Tanh(s, name="bad")), "'bad'.*can only be scaled"),
    "changed weights": (attention(after=lambda m, mask, w: m.Mul(w, SLOPES, name="bad")), "'bad'.*after their softmax"),
    "mean": (lambda m, x, mask: m.ReduceMean(x, [1], name="bad"), f"'bad'.*mean {OVER_PADDING}"),
    "masked mean": (lambda m, x, mask: m.ReduceMean(m.Mul(x, real(m, mask)), [1], name="bad"), "'bad'.*mean over"),
    "sum, masked too early": (
        lambda m, x, mask: m.ReduceSum(m.dense(m.Mul(x, real(m, mask))), [1], name="bad"),
        f"'bad'.*sum {OVER_PADDING}",
    ),
    "max over zeros": (lambda m, x, mask: m.ReduceMax(m.Mul(x, real(m, mask)), [1], name="bad"), "'bad'.*max over"),
    "softmax over tokens": (lambda m, x, mask: m.Softmax(x, axis=1, name="bad"), f"'bad'.*{OVER_PADDING}"),
    "norm over tokens": (lambda m, x, mask: m.LayerNormalization(x, [1.0], axis=1, name="bad"), "'bad'.*normalises"),
    "over the batch": (lambda m, x, mask: m.ReduceMax(x, [0], name="bad"), "'bad'.*mixes different sequences"),
    "padded length": (lambda m, x, mask: m.Div(x, m.floats(m.Gather(m.Shape(x), 1)), name="bad"), f"'bad'.*{OPERAND}"),
    "first sequence's length": (lambda m, x, mask: m.Div(x, m.Gather(length(m, mask), 0)), OPERAND),
    "positions from the end": (
        lambda m, x, mask: m.Add(x, m.Unsqueeze(m.floats(m.Sub(m.Gather(m.Shape(x), 1), m.positions(x))), [1])),
        OPERAND,
    ),
    "last padded token": (lambda m, x, mask: m.Gather(x, -1, axis=1, name="bad"), f"'bad'.*{ONE_TOKEN}"),
    "second token": (lambda m, x, mask: m.Gather(x, 1, axis=1), ONE_TOKEN),
    "first sequence": (lambda m, x, mask: m.Gather(x, 0), ONE_TOKEN),
    "reversed tokens": (lambda m, x, mask: m.Slice(x, [-1], [-(2**60)], [1], [-1]), ONE_TOKEN),
    "tokens cut off, far out": (lambda m, x, mask: m.Slice(x, [0], [100], [1]), ONE_TOKEN),
    "token put in front": (lambda m, x, mask: m.Concat(m.Slice(x, [0], [1], [1]), x, axis=1), "joins along the seq"),
    "reshape for transpose": (lambda m, x, mask: m.Reshape(m.Transpose(x, perm=[1, 0, 2]), m.Shape(x)), MIXES),
    "pairs of tokens": (lambda m, x, mask: m.Add(m.Unsqueeze(x, [1]), m.Unsqueeze(x, [2])), MIXES),
    "attention across the batch": (
        lambda m, x, mask: m.Einsum(x, x, equation="asd,bsd->sab", name="bad"),
        "'bad'.*different sequences",
    ),
    "cubic norm": (lambda m, x, mask: m.LpNormalization(x, p=3, name="bad"), "'bad'.*p must be 1 or 2, not 3"),
    "running sum": (lambda m, x, mask: m.CumSum(x, 1, name="bad"), r"'bad' \(onnx.CumSum\).*not on tokens"),
    "constant output": (lambda m, x, mask: m.floats(mask), "output 'y' does not depend on the tokens"),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_the_packed_graph_gives_what_the_padded_one_does_on_real_tokens(tmp_path, name):
    assert_same(written(tmp_path, ACCEPTED[name]))


@pytest.mark.full
@pytest.mark.parametrize("name", ACCEPTED)
def test_the_packed_graph_compiles(tmp_path, name):
    graph = remove_padding(import_model(written(tmp_path, ACCEPTED[name])).graph)
    assert_runs_right(graph, {"x": X[REAL]}, offsets_of(LENGTHS))


@pytest.mark.parametrize("name", REFUSED)
def test_a_graph_whose_result_padding_changes_is_refused_by_its_node(tmp_path, name):
    build, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        import_model(written(tmp_path, build))


@pytest.mark.parametrize("name", ["causal", "mean", "first token", "sinusoids"])
def test_fixed_sizes_are_packed_too(tmp_path, name):
    assert_same(written(tmp_path, ACCEPTED[name], batch=len(LENGTHS), sequence=PADDED))


def old_opset(m, x, mask):
    """Axes, bounds and sizes are attributes, and a softmax takes all the axes from its own on."""
    low = m.Mul(m.Sub(1.0, m.floats(m.Unsqueeze(mask, axes=[1, 2]))), -1e4)
    y = m.Split(m.attention(x, lambda s: m.Add(s, low)), axis=2, split=[4, 12], results=2)[1]
    y = m.Softmax(m.Reshape(m.Clip(y, min=-0.5), [0, 0, 3, 4]), axis=2)
    return m.ReduceMean(m.Squeeze(m.Slice(y, starts=[0], ends=[1], axes=[1]), axes=[1]), axes=[1], keepdims=0)


def new_opset(m, x, mask):
    places = m.Expand(m.positions(x), m.Shape(mask))
    y = m.RotaryEmbedding(m.RMSNormalization(x, m.weight(WIDTH)), *m.weight(2, 20, 4), places, num_heads=HEADS)
    visible = m.Expand(m.Not(hidden_keys(m, mask)), m.Concat(m.Shape(mask, start=1), [1], axis=0))
    return m.Swish(m.Attention(y, m.dense(y, 8), m.dense(x, 8), visible, q_num_heads=HEADS, kv_num_heads=1))


@pytest.mark.parametrize(("opset", "build"), [(9, old_opset), (24, new_opset)])
def test_the_oldest_and_the_newest_operators_are_packed(tmp_path, opset, build):
    assert_same(written(tmp_path, build, opset=opset))


def test_weights_over_a_fixed_length_are_refused(tmp_path):
    path = written(tmp_path, lambda m, x, mask: m.MatMul(m.weight(PADDED, PADDED), x, name="bad"), sequence=PADDED)
    with pytest.raises(InputError, match=r"'bad'.*weights mix different positions"):
        import_model(path)


def test_a_model_for_one_sequence_at_a_time_needs_no_mask(tmp_path):
    m = Padded(batch=1)
    path = m.save(tmp_path / "model.onnx", y=m.ReduceMean(m.attention(m.input("x", "float32", WIDTH)), [1], keepdims=0))
    found = evaluate(remove_padding(import_model(path).graph), {"x": X[REAL]}, offsets_of(LENGTHS))["y"]
    expected = np.concatenate([run(path, x=x[None, :length]) for x, length in zip(X, LENGTHS, strict=True)])
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_mask_of_minus_infinity_can_be_the_input(tmp_path):
    m = Padded()
    x, mask = m.input("x", "float32", WIDTH), m.input("bias", "float32")
    path = m.save(tmp_path / "model.onnx", y=m.attention(x, lambda s: m.Add(s, m.Unsqueeze(mask, [1, 2]))))
    assert_same(path, x=X, bias=np.where(REAL, 0, -np.inf).astype(np.float32))


def test_a_mask_can_be_made_from_an_id(tmp_path):
    m = Padded()
    x = m.Gather(m.weight(VOCABULARY, WIDTH), m.input("words", "int32"))
    padding = m.Unsqueeze(m.Equal("words", np.int32(7)), [1, 2])
    path = m.save(tmp_path / "model.onnx", y=m.attention(x, lambda s: m.Where(padding, -1e9, s)))
    ids = np.where(REAL, np.random.default_rng(0).integers(8, VOCABULARY, REAL.shape), 7)
    assert_same(path, {"words": ids[REAL]}, words=ids.astype(np.int32))
    assert import_model(path).masked_ids == {"words": 7}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m, table, ids: m.Gather(table, m.Add(ids, 1)), "ids are changed"),
        (lambda m, table, ids: m.Gather(table, m.Where(m.Equal(ids, 41), 0, ids)), "ids are changed"),
        (
            lambda m, table, ids: m.Where(m.Unsqueeze(m.Equal(ids, 41), [2]), m.weight(WIDTH), m.Gather(table, ids)),
            "not a mask of the padding",
        ),
    ],
)
def test_special_treatment_of_some_ids_is_noticed(tmp_path, build, message):
    m = Padded()
    ids, _ = m.input("ids", "int64"), m.input("attention_mask", "int64")
    with pytest.raises(InputError, match=message):
        import_model(m.save(tmp_path / "model.onnx", y=build(m, m.weight(VOCABULARY, WIDTH), ids)))


def test_an_empty_sequence_pools_to_zero(tmp_path):
    graph = remove_padding(import_model(written(tmp_path, ACCEPTED["mean"])).graph)
    np.testing.assert_allclose(evaluate(graph, {"x": X[0, :1]}, [0, 0, 1])["y"], [np.zeros(WIDTH), X[0, 0]])


def test_reshapes_masks_and_scales_leave_nothing_behind(tmp_path):
    graph = remove_padding(import_model(write_onnx(tmp_path / "model.onnx")).graph)
    (node,) = (node for node in graph.nodes if node.op == "attention")
    assert node.attrs == {"heads": HEADS, "scale": pytest.approx(8**-0.5), "causal": False}
    assert list(graph.inputs) == ["input_ids"]
    on_tokens = {node.op for node in graph.nodes[:-1] if graph.tensor_type(node.name).rows == "T"}
    assert on_tokens == {"positions", "gather", "add", "linear", "attention", "layer_norm"}


def test_a_packed_graph_is_left_as_it_is():
    graph = encoder()
    assert remove_padding(graph) is graph


def random_program(m, x, mask, random):
    """Steps that may or may not keep tokens apart. -1 and -2 stand for the batch and the sequence."""
    shape = [-1, -2, WIDTH]
    x = m.Mul(x, real(m, mask)) if random.random() < 0.5 else x
    for step in random.integers(9, size=6):
        axis = int(random.integers(len(shape)))
        size = shape[axis]
        if step == 0:
            order = random.permutation(len(shape)).tolist()
            x, shape = m.Transpose(x, perm=order), [shape[place] for place in order]
        elif step == 1 and size > 2 and size % 2 == 0:
            sizes = m.Shape(x)
            x = m.Reshape(x, m.Concat(m.Slice(sizes, [0], [axis]), [2, -1], m.Slice(sizes, [axis + 1], [99]), axis=0))
            shape[axis : axis + 1] = [2, size // 2]
        elif step == 2 and axis and min(shape[axis - 1 : axis + 1]) > 0:
            sizes = m.Shape(x)
            x = m.Reshape(x, m.Concat(m.Slice(sizes, [0], [axis - 1]), [-1], m.Slice(sizes, [axis + 1], [99]), axis=0))
            shape[axis - 1 : axis + 1] = [shape[axis - 1] * size]
        elif step == 3 and size > 1:
            start, stride = int(random.integers(size - 1)), int(random.integers(1, 4))
            x, shape[axis] = m.Slice(x, [start], [size], [axis], [stride]), len(range(start, size, stride))
        elif step == 4 and size > 0:
            x, shape[axis] = m.Concat(x, m.Tanh(x), axis=axis), 2 * size
        elif step == 5 and size != -1:
            x, shape[axis] = getattr(m, random.choice(["ReduceSum", "ReduceMax", "ReduceL2"]))(x, [axis]), 1
        elif step == 6:
            x = getattr(m, random.choice(["Add", "Mul"]))(x, m.weight(*(max(each, 1) for each in shape[axis:])))
        elif step == 7 and size != -1:
            x = m.Sub(x, m.Softmax(x, axis=axis) if size > 0 else m.Slice(x, [0], [1], [axis]))
        elif step == 8 and shape[-1] > 0:
            x, shape[-1] = m.dense(x, 6, shape[-1]), 6
    return m.Transpose(x, perm=sorted(range(len(shape)), key=lambda place: {-1: 0, -2: 1}.get(shape[place], 2)))


def test_a_random_program_is_packed_right_or_refused(tmp_path):
    packed = 0
    for seed in range(80):
        random = np.random.default_rng(seed)
        try:
            assert_same(written(tmp_path, lambda m, x, mask, random=random: random_program(m, x, mask, random)))
            packed += 1
        except InputError as error:
            assert OVER_PADDING in str(error), seed
    assert 60 < packed < 80
