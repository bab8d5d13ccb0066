import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import offsets_of
from models import import_path, upload_of
from originals import EXPORTS, PAIRS, TEXTS, recorded
from padded import WIDTH, Padded, write_onnx

from ragtune.errors import InputError
from ragtune.runtime.text import TextCodec
from tuner.graph.compiler import compile_graph
from tuner.graph.drawing import as_dot, as_text
from tuner.graph.evaluate import evaluate
from tuner.graph.frontends import import_model
from tuner.graph.passes.padding import remove_padding

MASKS = ("attention_mask", "mask", "padding", "lengths")


def assert_matches_onnx_runtime(path, imported):
    """On other sizes than the export's example, wherever the file takes them."""
    session, random = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    width = imported.padded_length or 23
    lengths = np.array([width - 1, 1, 5])
    real = np.arange(width) < lengths[:, None]
    feeds = {"attention_mask": real * 1, "mask": real * 1, "padding": ~real, "lengths": lengths}
    feeds |= {"input_ids": random.integers(0, 9, real.shape), "token_type_ids": random.integers(0, 2, real.shape)}
    feeds["ids"] = (random.integers(1, 50, real.shape) * real).astype("i4" if "keras" in str(path) else "i8")
    given = {each.name: each.shape[-1] for each in session.get_inputs()}
    feeds["x"] = random.standard_normal((*real.shape, given.get("x", 1)), np.float32)
    packed = {name: feeds[name][real] for name in given if name not in MASKS}
    turned = path.parent.name.endswith("_sequence")
    feeds["x"] = feeds["x"].swapaxes(0, int(turned))
    results = session.run(None, {name: feeds[name] for name in given})
    graph = remove_padding(imported.graph)
    assert list(graph.inputs) == list(packed)
    found = evaluate(graph, packed, offsets_of(lengths))
    for output, expected in zip(session.get_outputs(), results, strict=True):
        expected = expected.swapaxes(0, int(turned))[real] if expected.ndim == 3 else expected
        assert found[output.name].shape == expected.shape
        np.testing.assert_allclose(found[output.name], expected, atol=1e-4, rtol=0, err_msg=output.name)
    assert graph.outputs[0] == session.get_outputs()[0].name
    compile_graph(imported.graph)


@pytest.mark.parametrize(
    ("part", "name"),
    [("originals", name) for name in EXPORTS["usual"]]
    + [pytest.param("more_originals", name, marks=pytest.mark.full) for name in EXPORTS["full"]],
)
def test_an_export_gives_what_onnx_runtime_does(request, part, name, tmp_path):
    path = request.getfixturevalue(part) / name / "model.onnx"
    assert_matches_onnx_runtime(path, import_model(upload_of(path, tmp_path)))


def test_optimums_export_of_minilm_gives_the_states_of_transformers(originals, tmp_path):
    imported = import_model(upload_of("Xenova/all-MiniLM-L6-v2", tmp_path))
    inputs, expected = recorded(originals, "minilm")
    found = evaluate(remove_padding(imported.graph), inputs, inputs["offsets"])
    np.testing.assert_allclose(found["last_hidden_state"], expected["last_hidden_state"], atol=1e-4, rtol=0)
    assert (imported.text.max_length, imported.text.embedding) == (512, "sentence_embedding")


@pytest.mark.parametrize(
    ("export", "name", "output"),
    [("hf_script_mpnet_eager", "mpnet", "sentence_embedding"), ("hf_script17_bert-cross_sdpa", "bert-cross", "logits")],
)
def test_an_export_beside_a_tokenizer_takes_text(originals, export, name, output, tmp_path):
    imported = import_model(upload_of(originals / export / "model.onnx", tmp_path))
    assert output == (imported.text.embedding or imported.text.score)
    codec, graph = TextCodec(imported.text, imported.tokenizer), remove_padding(imported.graph)
    tokens = codec.pairs(PAIRS) if imported.text.score else codec.texts(TEXTS)
    found = evaluate(graph, tokens, tokens["offsets"])
    np.testing.assert_allclose(found[output], recorded(originals, name)[1][output], atol=1e-4, rtol=0)
    assert "zeros_unless_given" not in {node.op for node in graph.nodes}


def test_weights_in_a_file_of_their_own_are_read(tmp_path):
    path = write_onnx(tmp_path / "model.onnx", external=True)
    assert_matches_onnx_runtime(path, import_path(path))
    with pytest.raises(InputError, match=r"no file 'weights\.data'"):
        import_model(path)
    (tmp_path / "weights.data").write_bytes(b"short")
    with pytest.raises(InputError, match="the weight 'weight_0' is damaged"):
        import_path(path)


def test_weights_outside_the_models_folder_are_refused(tmp_path):
    model = onnx.load(write_onnx(tmp_path / "model.onnx", external=True), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        import_path(tmp_path / "inner/model.onnx")


def test_the_padded_graph_can_be_shown(tmp_path):
    graph = import_model(write_onnx(tmp_path / "model.onnx")).graph
    assert "float32[batch, sequence, 16] = onnx.Gather(weight_0, input_ids" in as_text(graph)
    assert "onnx.Softmax" in as_dot(graph)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m, x: m.Conv(x, m.weight(3, 3, 3), name="it"), r"'it' \(onnx.Conv\).*convolutions are out of scope"),
        (lambda m, x: m.LSTM(x, x, x, name="it"), r"'it' \(onnx.LSTM\): this operator is not supported$"),
        (
            lambda m, x: m.BiasGelu(x, domain="com.microsoft"),
            r"com.microsoft.BiasGelu.*before ONNX Runtime's optimiser",
        ),
        (lambda m, x: m.DynamicQuantizeLinear(x, results=3)[1], "before quantisation"),
        (lambda m, x: m.Dropout(x, 0.5, True), "training, which is out of scope"),
        (lambda m, x: m.Add(x, np.float16(1)), "has the type float16; export the model in float32"),
        (lambda m, x: m.Add(x, name="it"), "malformed.*node name: it"),
        (lambda m, x: m.Tanh(x, alpha=2, name="it"), "'it'.*malformed"),
        (lambda m, x: m.Add(x, "nothing", name="it"), "'it' reads 'nothing'"),
        (lambda m, x: m.Add(x, m.weight(5), name="it"), "'it'.*do not fit"),
        (lambda m, x: m.Softmax(x, axis=7, name="it"), "'it'.*do not fit"),
        (lambda m, x: m.Pow(x, 0.3), "exponent"),
        (lambda m, x: m.Add(x, m.input("bias", "float32", "any")), r"'bias' is float32\[batch, sequence, any\]"),
        (lambda m, x: m.Add(x, m.input("offsets", "float32", WIDTH)), "cannot be named 'offsets'"),
        (lambda m, x: m.Mul(m.input("a_mask", "float32"), m.input("b_mask", "float32")), "only one input can be"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, build, message):
    m = Padded()
    with pytest.raises(InputError, match=message):
        import_model(m.save(tmp_path / "model.onnx", y=build(m, m.input("x", "float32", WIDTH))))


def test_a_node_that_no_output_needs_may_be_anything(tmp_path):
    m = Padded()
    m.Conv(m.input("x", "float32", WIDTH), m.weight(3, 3, 3))
    graph = import_model(m.save(tmp_path / "model.onnx", y=m.Tanh("x"))).graph
    assert [node.op for node in remove_padding(graph).nodes] == ["tanh", "tuple"]


def test_a_damaged_file_is_refused_or_read_but_never_crashes(tmp_path):
    path = write_onnx(tmp_path / "model.onnx")
    content, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(60):
        damaged = bytearray(content)
        damaged[random.integers(2500)] = random.integers(128)  # The nodes come first.
        path.write_bytes(damaged)
        try:
            import_model(path)
        except InputError:
            refused += 1
    assert refused > 30
