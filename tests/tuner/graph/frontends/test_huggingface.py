import ml_dtypes
import numpy as np
import pytest
from models import FAMILIES, edit_json, import_path, upload_of, write_json, write_model, write_modules
from originals import PAIRS, REAL, TEXTS, recorded
from safetensors.numpy import load_file, save_file

from ragtune.errors import InputError
from ragtune.runtime.text import TextCodec
from tuner.graph.evaluate import evaluate
from tuner.graph.frontends import import_model

EMBEDDERS = [*FAMILIES, "bert-old", "roberta-old", "mpnet-old", "modules", "modules-saved", "cased"]
CROSS_ENCODERS = [*(f"{family}-cross" for family in FAMILIES), "saved-cross", "ms-marco"]


def compare(originals, name, tmp_path, encode=None):
    imported = import_model(upload_of(REAL.get(name, originals / name), tmp_path))
    inputs, expected = recorded(originals, name)
    if encode:
        tokens = encode(TextCodec(imported.text, imported.tokenizer))
        for key, values in inputs.items():
            np.testing.assert_array_equal(tokens[key], values, err_msg=key)
        inputs = tokens
    found = evaluate(imported.graph, inputs, inputs["offsets"])
    assert found.keys() >= expected.keys() - {"scores"}
    for key in found.keys() & expected.keys():
        np.testing.assert_allclose(found[key], expected[key], atol=1e-4, rtol=0, err_msg=key)
    return imported, found, expected


@pytest.mark.parametrize("name", [*EMBEDDERS, pytest.param("minilm", marks=pytest.mark.full)])
def test_an_embedder_gives_the_tokens_states_and_embeddings_of_sentence_transformers(originals, name, tmp_path):
    imported, _, _ = compare(originals, name, tmp_path, lambda codec: codec.texts(TEXTS))
    assert imported.graph.outputs == ("last_hidden_state", "sentence_embedding")
    assert (imported.text.embedding, imported.text.score) == ("sentence_embedding", None)


@pytest.mark.parametrize("name", CROSS_ENCODERS)
def test_a_cross_encoder_gives_the_tokens_and_scores_of_sentence_transformers(originals, name, tmp_path):
    imported, found, expected = compare(originals, name, tmp_path, lambda codec: codec.pairs(PAIRS))
    assert imported.graph.outputs[0] == imported.text.score == "logits"
    scores = 1 / (1 + np.exp(-found["logits"])) if imported.text.activation == "sigmoid" else found["logits"]
    np.testing.assert_allclose(scores.squeeze(), expected["scores"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["mpnet-long", "tagger", "answerer"])
def test_distant_tokens_and_other_heads_match_transformers(originals, name, tmp_path):
    compare(originals, name, tmp_path)


@pytest.mark.parametrize(
    ("family", "labels", "optional"), [("bert", 0, True), ("bert", 1, False), ("roberta", 1, True)]
)
def test_token_types_may_be_left_out_unless_they_tell_a_pair_apart(tmp_path, family, labels, optional):
    graph = import_path(write_model(tmp_path / "model", family, labels=labels)).graph
    assert [node.op == "zeros_unless_given" for node in graph.readers()["token_type_ids"]] == [optional]


def test_a_model_without_a_tokenizer_takes_ids_only(tmp_path):
    folder = write_model(tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    imported = import_path(folder)
    assert (imported.text, imported.tokenizer) == (None, None)


def test_text_is_never_longer_than_the_positions_allow(tmp_path):
    folder = write_model(tmp_path / "model", "roberta", longest=12)
    assert import_path(folder).text.max_length == 12


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "gpt2"}, "'gpt2' is not supported; the types are bert, "),
        ("config.json", {"is_decoder": True}, "only encoders"),
        ("config.json", {"position_embedding_type": "relative_key"}, "'relative_key' is not supported"),
        ("config.json", {"hidden_act": "mish"}, "activation 'mish'"),
        ("config.json", {"num_attention_heads": 5}, "5 heads do not divide"),
        ("config.json", {"num_attention_heads": 0}, "config.json is wrong: num_attention_heads"),
        ("config.json", {"num_hidden_layers": 10**9}, "weights lack encoder.layer.2.attention.self.query.weight"),
        ("config.json", {"hidden_size": 64}, r"has shape \[40, 32\], but the configuration asks for \[any, 64\]"),
        ("config.json", {"id2label": {"0": "\ud800"}}, "config.json is not valid Unicode"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling mode 'median'"),
        ("sentence_bert_config.json", {"max_seq_length": -1}, "max_seq_length"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 3}}}, "processing_kwargs"),
        ("tokenizer.json", {"model": 1}, "describes no tokenizer"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(tmp_path, file, changes, message):
    folder = write_model(tmp_path / "model")
    edit_json(folder / file, **changes)
    with pytest.raises(InputError, match=message):
        import_path(folder)


def test_modules_that_cannot_be_honoured_are_refused(tmp_path):
    folder = write_model(tmp_path / "model")
    dense = {"out_features": 4, "bias": False, "activation_function": "own.Tanh"}
    for modules, message in [
        ([("Pooling", {}), ("LSTM", {})], "module LSTM is not supported"),
        ([("Normalize", None)], "Normalize is not supported at place 1"),
        ([("Pooling", {}), ("Dense", dense, {"linear.weight": np.ones((4, 32), "f4")})], "activation 'own.Tanh'"),
        ([("Pooling", {}), ("Normalize", {"module_input_name": "token_embeddings"})], "module_input_name"),
    ]:
        write_modules(folder, *modules)
        with pytest.raises(InputError, match=message):
            import_path(folder)
    write_json(folder / "modules.json", [{"path": "", "type": "own.Transformer"}])
    with pytest.raises(InputError, match="code of the model's own"):
        import_path(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values: values.astype(np.int8), "is I8; quantised"),
        (lambda values: (values * np.nan).astype(ml_dtypes.bfloat16), "holds NaN"),
    ],
)
def test_unusable_weights_are_named(tmp_path, change, message):
    path, name = write_model(tmp_path / "model") / "model.safetensors", "encoder.layer.1.output.dense.weight"
    tensors = load_file(path)
    save_file(tensors | {name: change(tensors[name])}, path)
    with pytest.raises(InputError, match=f"{name} {message}"):
        import_path(path.parent)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "modules.json", "tokenizer.json"])
def test_a_file_that_was_cut_short_is_named(tmp_path, name):
    path = write_model(tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"the model's {name} is (damaged|not JSON)"):
        import_path(path.parent)
