"""Each family against transformers' own class."""

import functools
import shutil

import gpus
import numpy as np
import pytest
import safetensors.numpy
from families import ASKED, CASES, LONGEST
from graphs import model_bundle
from models import edit_json, import_path, upload_of
from originals import recorded

import ragtune
from ragtune.errors import InputError
from tuner.graph.architectures.base import HIDDEN, IDS
from tuner.graph.builder import Builder
from tuner.graph.check import check_model, make_probes
from tuner.graph.compiler import compile_graph
from tuner.graph.evaluate import evaluate
from tuner.graph.frontends import import_model
from tuner.graph.frontends.files import in_folder
from tuner.graph.frontends.network import open_network
from tuner.ops import program_of


def graph_of(folder, case):
    builder = Builder()
    network = open_network(builder, in_folder(folder), "")
    keys = builder.input("hidden_keys", IDS) if case.hides_keys else None
    outputs = network.outputs(head=case.head.replace("CausalLM", ""), keys=keys)
    if case.head == "CausalLM":
        outputs["logits"] = network.token_logits(outputs[HIDDEN], ASKED)
    return builder.finish(outputs)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, atol=1e-4, rtol=0, err_msg=key)


@pytest.mark.parametrize("name", CASES)
def test_a_family_gives_the_outputs_of_transformers(families, name):
    inputs, expected = recorded(families, name)
    assert_same(evaluate(graph_of(families / name, CASES[name]), inputs, inputs["offsets"]), expected)


@pytest.mark.parametrize("name", CASES)
def test_the_original_of_the_check_is_the_model_as_transformers_loads_it(families, name):
    _, expected = recorded(families, name)
    if CASES[name].head == "CausalLM":
        del expected["logits"]
    with np.load(families / name / "outputs.npz") as found:
        assert_same(dict(found), expected)


@pytest.mark.parametrize("name", CASES)
def test_a_family_is_written_as_valid_kernels(families, name):
    kernels = compile_graph(graph_of(families / name, CASES[name])).kernels
    assert kernels and all(program_of(kernel).statements for kernel in kernels)


_SLOWER = ("modernbert-masked", "gemma3-embedder", "nomic", "t5-whole", "deberta-v3", "deberta-v2", "llama-unpadded")


@pytest.mark.parametrize("name", ["qwen3-reranker", *(pytest.param(name, marks=pytest.mark.full) for name in _SLOWER)])
def test_a_compiled_family_gives_them_too_up_to_its_last_position(families, name):
    inputs, expected = recorded(families, name)
    model = ragtune.load(model_bundle(graph_of(families / name, CASES[name])))
    assert_same(dict(zip(model.outputs, model(**inputs, output=model.outputs), strict=True)), expected)
    longer = {key: np.zeros(LONGEST + 1, np.int64) for key in inputs} | {"offsets": np.array([0, LONGEST + 1])}
    if name.startswith(("t5", "deberta")):
        assert len(model(**longer, output=HIDDEN)) == LONGEST + 1
    else:
        with pytest.raises(InputError, match=str(LONGEST)):
            model(**longer)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "original", "longest"),
    [
        ("answerdotai/ModernBERT-base", "ModernBertModel", 8192),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaModel", 8192),
        ("google-t5/t5-small", "T5EncoderModel", None),
    ],
)
def test_a_published_model_passes_the_check(name, original, longest, tmp_path):
    imported = import_model(upload := upload_of(name, tmp_path))
    model = ragtune.load(model_bundle(imported.graph, "float32", imported.text, imported.tokenizer))
    agreement = check_model(model, make_probes(upload, imported))
    assert f"({original})" in agreement.reference and "not compared" not in agreement.reference
    assert model.steps.max_length == longest


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "rope_type 'longrope' is not supported"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "'linear' needs the setting factor"),
        ("llama", {"rope_scaling": {"mrope_section": [4, 4]}}, "setting mrope_section is not supported"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ("llama", {"num_key_value_heads": 3}, "3 key heads do not divide the 4"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"layer_types": ["full_attention"]}, "lists 1 layers of 2"),
        ("qwen2", {"auto_map": {"AutoModel": "own.Qwen2Model"}}, 'own.Qwen2Model.* add "is_causal": false'),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types.0"),
        ("qwen3", {"use_sliding_window": False}, "layers.0.self_attn a window, but no sliding_window"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0"),
        ("modernbert", {"is_causal": True}, "is_causal True is not supported in a modernbert model"),
        ("nomic", {"moe_every_n_layers": 2}, "moe_every_n_layers 2"),
        ("nomic", {"rotary_emb_fraction": 0.5}, "rotary_emb_fraction 0.5"),
        ("nomic", {"n_layer": 1}, "weight encoder.layers.1.attn.Wqkv.weight, which no nomic_bert model has"),
        ("bert-masked", {"position_embedding_type": "alibi"}, "'alibi' is not supported"),
        ("bert-masked", {"model_type": "new"}, "'new' is not supported.* code of its own"),
        ("t5", {"feed_forward_proj": "gated-mish"}, "activation 'mish'"),
        ("t5", {"architectures": ["T5ForSequenceClassification"]}, "head for SequenceClassification is not supported"),
        ("deberta-v3", {"pos_att_type": "c2p|p2p"}, "pos_att_type"),
        ("deberta-v3", {"position_buckets": 64}, "position_buckets must be an even number from 4 to 44"),
        ("deberta-v2", {"conv_kernel_size": 4}, "must be odd"),
    ],
)
def test_what_is_not_built_is_refused_by_name(families, tmp_path, name, changes, message):
    folder = shutil.copytree(families / name, tmp_path / name)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        import_path(folder)


def test_a_weight_that_only_the_models_own_code_would_read_is_refused(families, tmp_path):
    folder = shutil.copytree(families / "bert-masked", tmp_path / "model")
    assert HIDDEN in import_path(folder).graph.outputs
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["bert.encoder.layer.0.attention.self.layer_norm_q.weight"] = np.ones(32, np.float32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"layer_norm_q\.weight, which no bert model has"):
        import_path(folder)


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3-reranker", *_SLOWER])
def test_a_family_gives_them_through_triton_and_stays_close_in_16_bits(families, name):
    (inputs, expected), graph = recorded(families, name), graph_of(families / name, CASES[name])
    build = functools.partial(gpus.bundle, backend="cuda")
    exact = ragtune.load(model_bundle(graph, build=build), device=gpus.DEVICES["cuda"])
    assert_same(dict(zip(exact.outputs, exact(**inputs, output=exact.outputs), strict=True)), expected)
    narrow = ragtune.load(model_bundle(graph, "bfloat16", build=build, storage="bfloat16"), device=gpus.DEVICES["cuda"])
    found, wanted = narrow(**inputs, output=HIDDEN), expected[HIDDEN]
    assert ((found * wanted).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(wanted, axis=1)).min() > 0.99
