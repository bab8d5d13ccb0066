"""The child of `text_answers.made`: python -m tests.support.make_text_answers FOLDER PART."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer, SparseEncoder

from tests.support.models import VOCABULARY, edit_json, write_json, write_model, write_modules
from tests.support.text_answers import EMBED_OPTIONS, PAIRS, QUERY, REAL, SENTENCES, TEXTS

SETTINGS = "config_sentence_transformers.json"
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPTS = {"query": "q: ", "document": "the d ", "other": "o "}
CHAT = """{{ bos_token }}{% if messages[0].role != 'system' %}be kind
{% endif %}{% for message in messages %}{{ message.role[0] }}:{{ message.content | trim }}{{ eos_token }}
{% endfor %}{% if add_generation_prompt %}so:{% endif %}"""
CHAT_IN_PARTS = "{% for message in messages %}[{{ message.content[0].text }}]{% endfor %} end"


def keep(root, name, **answers):
    (root / f"{name}.json").write_text(json.dumps(answers, default=lambda values: values.tolist()))


def ranking(model):
    scores = model.similarity(model.encode_query([QUERY]), model.encode_document(TEXTS))[0].tolist()
    return sorted(({"corpus_id": at, "score": one} for at, one in enumerate(scores)), key=lambda one: -one["score"])


def embedder(root, name):
    model, names = SentenceTransformer(str(root / name), device="cpu"), {"dimensions": "truncate_dim"}
    names["normalize"] = "normalize_embeddings"
    options = [{names.get(key, key): value for key, value in one.items()} for one in EMBED_OPTIONS]
    keep(root, name, embed=[model.encode(TEXTS, **one) for one in options], rank=ranking(model))


def reranker(root, name):
    model = CrossEncoder(str(root / name), device="cpu")
    prompted = model.predict(PAIRS, prompt="be fair ")
    keep(root, name, score=model.predict(PAIRS), prompted=prompted, rank=model.rank(QUERY, TEXTS))


def sparse(root, name):
    model = SparseEncoder(str(root / name), device="cpu")
    keep(root, name, weights=model.encode(TEXTS).to_dense(), rank=ranking(model))


def late(root, name):
    model = MultiVectorEncoder(str(root / name), device="cpu")
    keep(root, name, queries=model.encode_query(TEXTS), documents=model.encode_document(TEXTS), rank=ranking(model))


def classifier(root, name, source=None, texts=TEXTS):
    run = transformers.pipeline("text-classification", source or str(root / name), device="cpu", truncation=True)
    pairs = run([{"text": QUERY, "text_pair": text} for text in texts if text])
    keep(root, name, best=run(texts), every=run(texts, top_k=None), pairs=pairs, one=run(texts[0]))
    return run.model


def tagger(root, name, source=None, texts=TEXTS):
    run = transformers.pipeline(
        "token-classification", source or str(root / name), device="cpu", aggregation_strategy="simple"
    )
    keep(root, name, entities=run(texts))
    return run.model


def random_weights(folder, kind, config):
    """In place of the folder's own. transformers' first weights are too small to tell right from wrong."""
    model = kind(config)
    for name, values in model.named_parameters():
        values.copy_(torch.randn_like(values) * 0.2 + ("norm.weight" in name.lower()))
    model.save_pretrained(folder)


def bare(folder, family="bert"):
    """A folder that sentence-transformers has not saved."""
    write_model(folder, family, head="ForPreTraining", layers=1)
    edit_json(folder / "tokenizer_config.json", model_max_length=24)
    return folder


def causal(folder, template, kind="Llama"):
    bare(folder, "roberta")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(vocab_size=VOCABULARY, num_hidden_layers=1, head_dim=8, **sizes)
    random_weights(folder, getattr(transformers, f"{kind}ForCausalLM"), config)
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": 64, "chat_template": template}
    write_json(folder / "tokenizer_config.json", tokens | settings)
    return folder


def embedders(root):
    for name, similarity, pooling in [
        ("prompted", None, {"pooling_mode": "mean"}),
        ("unpooled-prompt", "dot", {"pooling_mode": MODES, "include_prompt": False}),
        ("euclidean", "euclidean", {"pooling_mode": "cls"}),
        ("manhattan", "manhattan", {"pooling_mode": "max"}),
    ]:
        folder = write_model(root / name, layers=1)
        write_modules(folder, ("Pooling", {"word_embedding_dimension": 32, **pooling}))
        prompts = {"passage": "p "} if name == "manhattan" else PROMPTS
        default = "other" if name == "prompted" else None
        edit_json(folder / SETTINGS, prompts=prompts, default_prompt_name=default, similarity_fn_name=similarity)
        embedder(root, name)
    causal(root / "chat", CHAT)
    embedder(root, "chat")


def rerankers(root):
    write_model(root / "cross", labels=1, layers=1)
    reranker(root, "cross")
    folder = write_model(root / "dense-head", layers=1)
    config = {"in_features": 32, "out_features": 1, "module_output_name": "scores"}
    weights = {"linear.weight": np.linspace(-1, 1, 32, dtype="f4")[None] / 4, "linear.bias": np.ones(1, "f4")}
    write_modules(folder, ("Pooling", {"embedding_dimension": 32, "pooling_mode": "cls"}), ("Dense", config, weights))
    edit_json(folder / SETTINGS, model_type="CrossEncoder")
    reranker(root, "dense-head")
    for name, template, kind, false in [("yes-no", CHAT, "Qwen3", 9), ("yes", CHAT_IN_PARTS, "Llama", None)]:
        model = CrossEncoder(str(causal(root / f"{name}-source", template, kind)), device="cpu")
        model[1].true_token_id, model[1].false_token_id = 7, false
        model[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
        model.save(str(root / name), create_model_card=False)
        reranker(root, name)


def sparse_encoders(root):
    folder = bare(root / "splade-old")
    random_weights(folder, transformers.BertForMaskedLM, transformers.AutoConfig.from_pretrained(folder))
    model = SparseEncoder(str(folder), device="cpu", prompts=PROMPTS, max_active_dims=20)
    model.save(str(root / "splade"), create_model_card=False)
    sparse(root, "splade")
    export(root, "splade", model[0].model.eval())
    write_modules(folder, ("SpladePooling", {"pooling_strategy": "sum", "activation_function": "log1p_relu"}))
    listed = (folder / "modules.json").read_text().replace("models.Transformer", "models.MLMTransformer")
    (folder / "modules.json").write_text(listed.replace(".models.", ".sparse_encoder.models."))
    edit_json(folder / SETTINGS, model_type="SparseEncoder")
    sparse(root, "splade-old")


def late_interaction(root):
    projection = {"linear.weight": np.random.default_rng(0).normal(size=(16, 32)).astype("f4")}
    folder = bare(root / "stanford")
    save_file(load_file(folder / "model.safetensors") | projection, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", architectures=["HF_ColBERT"])
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["model"]["vocab"] |= {f"[unused{at}]": len(saved["model"]["vocab"]) + at for at in (0, 1)}
    write_json(folder / "tokenizer.json", saved)
    write_json(folder / "artifact.metadata", {"query_maxlen": 12, "doc_maxlen": 20})
    late(root, "stanford")

    model = MultiVectorEncoder(str(folder), device="cpu", similarity_fn_name="meanmaxsim", truncate_dim=8)
    model[0].query_expansion = {"strategy": "min", "length": 10, "attend": True, "token": "[PAD]"}
    model[2].skiplist_tasks, model[2].keep_only_token_ids = ["query"], list(range(2, 70))
    model.save(str(root / "multi-vector"), create_model_card=False)
    late(root, "multi-vector")

    folder = write_model(root / "pylate", "roberta", layers=1)
    saved = json.loads((folder / "tokenizer.json").read_text())
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False) | {"normalized": True}
    for at, marker in enumerate(("[Q] ", "[D] "), len(saved["model"]["vocab"])):
        saved["added_tokens"].append({"id": at, "content": marker, **flags})
    write_json(folder / "tokenizer.json", saved)
    config = {"in_features": 32, "out_features": 16, "bias": False, "activation_function": "torch.nn.Identity"}
    write_modules(folder, ("Dense", config, projection))
    listed = (folder / "modules.json").read_text()
    (folder / "modules.json").write_text(
        listed.replace("sentence_transformers.models.Dense", "pylate.models.Dense.Dense")
    )
    edit_json(folder / SETTINGS, query_prefix="[Q] ", document_prefix="[D] ", query_length=14, document_length=30)
    edit_json(folder / SETTINGS, similarity_fn_name="MaxSim", attend_to_expansion_tokens=False)
    late(root, "pylate")
    modern = shutil.copytree(folder, root / "pylate-modernbert")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    ids = {f"{role}_token_id": 1 for role in ("pad", "bos", "eos", "cls", "sep")}
    random_weights(
        modern, transformers.ModernBertModel, transformers.ModernBertConfig(vocab_size=VOCABULARY, **sizes, **ids)
    )
    tokens = {"tokenizer_class": "PreTrainedTokenizerFast", "mask_token": "<mask>", "pad_token": "<pad>"}
    write_json(modern / "tokenizer_config.json", tokens | {"model_input_names": ["input_ids", "attention_mask"]})
    late(root, "pylate-modernbert")
    edit_json(
        shutil.copytree(folder, root / "pylate-unexpanded") / SETTINGS,
        model_type="ColBERT",
        do_query_expansion=False,
        skiplist_words=["the", "no such token"],
    )
    late(root, "pylate-unexpanded")


def export(root, name, model):
    folder = shutil.copytree(root / name, root / f"{name}-onnx", ignore=shutil.ignore_patterns("*.safetensors"))
    inputs = {key: torch.ones(2, 8, dtype=torch.int64) for key in ("input_ids", "attention_mask", "token_type_ids")}
    axes = {key: {0: "batch", 1: "sequence"} for key in inputs}
    names = {"input_names": list(inputs), "output_names": ["logits"], "dynamic_axes": axes}
    torch.onnx.export(model, (), folder / "model.onnx", kwargs=inputs, dynamo=False, opset_version=17, **names)
    shutil.copy(root / f"{name}.json", root / f"{name}-onnx.json")


def pipelines(root):
    for name, labels, problem in [
        ("sentiment", 3, None),
        ("multi-label", 3, "multi_label_classification"),
        ("regression", 1, "regression"),
        ("one-label", 1, None),
    ]:
        folder = write_model(root / name, labels=labels, layers=1)
        edit_json(folder / "config.json", problem_type=problem)
        if name == "one-label":
            edit_json(folder / "config.json", id2label={"0": "LABEL_0"})
        model = classifier(root, name)
        if name == "sentiment":
            export(root, name, model)
    for family in ("bert", "roberta", "xlm-roberta"):
        folder = write_model(root / f"{family}-tagger", family, labels=5, head="ForTokenClassification", layers=1)
        edit_json(folder / "config.json", id2label=dict(enumerate(["O", "B-PER", "I-PER", "I-LOC", "S-ORG"])))
        model = tagger(root, folder.name)
        if family == "bert":
            export(root, folder.name, model)


def real(root):
    classifier(root, "sst2", REAL["sst2"], SENTENCES)
    tagger(root, "ner", REAL["ner"], SENTENCES)
    model = SentenceTransformer(REAL["smollm2"], device="cpu", model_kwargs={"dtype": torch.float32})
    ids = [[model.preprocess([text], prompt=one)["input_ids"][0] for text in SENTENCES] for one in (None, "Be brief.")]
    keep(root, "smollm2", ids=ids, vector=model.encode(SENTENCES[0]))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for make in (
        [real] if sys.argv[2] == "full" else [embedders, rerankers, sparse_encoders, late_interaction, pipelines]
    ):
        make(Path(sys.argv[1]))
