"""Tiny random models as Hugging Face folders. They are written without PyTorch, in milliseconds."""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tuner.graph.frontends import import_model
from tuner.graph.frontends.sources import gather_to

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet")
LONGEST = 40
"""The longest sequence that a tiny model's positions allow. Text is cut to 24 tokens."""
VOCABULARY = 300

_CLASSES = {"bert": "Bert", "distilbert": "DistilBert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_CLASSES["mpnet"] = "MPNet"
# Queries, keys, values, attention's output, its norm, the two feed-forward layers, and their norm.
_BERT_LAYER = """attention.self.query attention.self.key attention.self.value attention.output.dense
    attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm"""
_LAYERS = {
    "distilbert": """attention.q_lin attention.k_lin attention.v_lin attention.out_lin
        sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm""",
    "mpnet": """attention.attn.q attention.attn.k attention.attn.v attention.attn.o
        attention.LayerNorm intermediate.dense output.dense output.LayerNorm""",
}


def write_model(folder, family="bert", *, labels=0, head=None, layers=2, width=32, heads=2, longest=LONGEST, seed=0):
    """An embedder (mean pooling, normalised), or with `labels` a cross-encoder. Returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    head = head or ("ForSequenceClassification" if labels else "Model")
    after_pad = family not in ("bert", "distilbert")
    config = {
        "model_type": family,
        "architectures": [_CLASSES[family] + head],
        "vocab_size": VOCABULARY,
        "max_position_embeddings": longest + 2 * after_pad,
        "pad_token_id": int(after_pad),
        "id2label": {str(label): f"label {label}" for label in range(labels or 2)},
    }
    if family == "distilbert":
        config |= {"dim": width, "n_layers": layers, "n_heads": heads, "hidden_dim": 2 * width}
    else:
        config |= {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
        config |= {"intermediate_size": 2 * width, "layer_norm_eps": 1e-5 if after_pad else 1e-12}
        config |= {"type_vocab_size": 1 if after_pad else 2}
    write_json(folder / "config.json", config)
    save_file(
        _weights(config, head, labels, layers, width, heads, seed), folder / "model.safetensors", {"format": "pt"}
    )
    _tokenizer(family).save(str(folder / "tokenizer.json"))
    tokenizer = {"tokenizer_class": f"{_CLASSES[family]}Tokenizer", "model_max_length": 24 if labels else longest}
    write_json(folder / "tokenizer_config.json", tokenizer)
    if head == "Model":
        write_json(folder / "sentence_bert_config.json", {"max_seq_length": 24, "do_lower_case": False})
        pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
        write_modules(folder, ("Pooling", pooling), ("Normalize", None))
    return folder


def write_modules(folder, *modules):
    """sentence-transformers' modules after the encoder, each as (kind, config) or (kind, config, weights)."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for place, (kind, config, *weights) in enumerate(modules, 1):
        path = f"{place}_{kind}"
        listed.append({"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"})
        (folder / path).mkdir(exist_ok=True)
        if config is not None:
            write_json(folder / path / "config.json", config)
        for tensors in weights:
            save_file(tensors, folder / path / "model.safetensors")
    write_json(folder / "modules.json", listed)


def write_json(path, value):
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def upload_of(model, folder):
    """What `ragtune model` would upload, as a file in `folder`."""
    upload = Path(folder) / f"{Path(model).name}.upload"
    gather_to(str(model), upload)
    return upload


def import_path(model):
    return import_model(upload_of(model, Path(model).parent))


def _weights(config, head, labels, layers, width, heads, seed):
    random, family, tensors = np.random.default_rng(seed), config["model_type"], {}
    prefix = "" if head == "Model" else family.removeprefix("xlm-") + "."

    def table(name, *shape):
        tensors[f"{name}.weight"] = random.normal(size=shape)

    def linear(name, rows, columns):
        tensors[f"{name}.weight"] = random.normal(size=(rows, columns)) / np.sqrt(columns)
        tensors[f"{name}.bias"] = random.normal(size=rows) / 4

    def norm(name):
        tensors[f"{name}.weight"], tensors[f"{name}.bias"] = random.normal([[1], [0]], 0.2, (2, width))

    table(f"{prefix}embeddings.word_embeddings", VOCABULARY, width)
    table(f"{prefix}embeddings.position_embeddings", config["max_position_embeddings"], width)
    if family == "mpnet":
        table(f"{prefix}encoder.relative_attention_bias", 32, heads)
    elif family != "distilbert":
        table(f"{prefix}embeddings.token_type_embeddings", config["type_vocab_size"], width)
    norm(f"{prefix}embeddings.LayerNorm")
    for layer in range(layers):
        stem = f"{prefix}{'transformer' if family == 'distilbert' else 'encoder'}.layer.{layer}"
        *square, first_norm, widen, narrow, second_norm = _LAYERS.get(family, _BERT_LAYER).split()
        for name in square:
            linear(f"{stem}.{name}", width, width)
        linear(f"{stem}.{widen}", 2 * width, width)
        linear(f"{stem}.{narrow}", width, 2 * width)
        norm(f"{stem}.{first_norm}")
        norm(f"{stem}.{second_norm}")
    if head == "ForSequenceClassification":
        classifiers = {"bert": ("bert.pooler.dense", "classifier"), "distilbert": ("pre_classifier", "classifier")}
        first, second = classifiers.get(family, ("classifier.dense", "classifier.out_proj"))
        linear(first, width, width)
        linear(second, labels, width)
    elif labels:
        linear("qa_outputs" if head == "ForQuestionAnswering" else "classifier", labels, width)
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def _tokenizer(family):
    """Of the family's own kind, with letters for most of its vocabulary."""
    bert = family in ("bert", "distilbert")
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"] if bert else ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]

    def numbered(tokens):
        return {token: number for number, token in enumerate([*special, *tokens])}

    if family == "roberta":
        merges = [("t", "h"), ("th", "e"), ("Ġ", "a"), ("i", "n")]
        tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        tokenizer = Tokenizer(models.BPE(numbered(tokens), merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif family == "xlm-roberta":
        tokens = [*special, "▁", "▁the", "▁a", *string.ascii_letters]
        tokenizer = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], unk_id=3))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
    else:
        special += [] if bert else ["[UNK]"]
        tokens = [*string.ascii_letters, *(f"##{letter}" for letter in string.ascii_letters), "the", "cat", *".,?!"]
        tokenizer = Tokenizer(models.WordPiece(numbered(tokens), unk_token="[UNK]"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = (
        processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        if bert
        else processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    )
    return tokenizer
