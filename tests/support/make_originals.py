"""The child of `originals.made`: python -m tests.support.make_originals FOLDER PART.

This folder stays off its path, where transformers would take kernels.py for a package of that name.
"""

import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.make_exports import exports
from tests.support.models import FAMILIES, VOCABULARY, edit_json, write_json, write_model, write_modules
from tests.support.originals import PAIRS, REAL, TEXTS


def record(root, name, model, features, **more):
    """Run a transformers model on a padded batch, and keep the real tokens."""
    mask = features["attention_mask"].bool()
    given = {key: features[key] for key in ("input_ids", "token_type_ids") if key in features}
    result = model(**given, attention_mask=mask.long(), output_hidden_states=True)
    outputs = {"last_hidden_state": result.hidden_states[-1][mask]}
    for key in {"logits", "start_logits", "end_logits"} & result.keys():
        outputs[key] = result[key] if "SequenceClassification" in type(model).__name__ else result[key][mask]
    inputs = {f"in.{key}": values[mask] for key, values in given.items()}
    np.savez(root / f"{name}.npz", **inputs, **outputs, **more, **{"in.offsets": np.cumsum([0, *mask.sum(1)])})


def embedder(root, name, source=None):
    model = SentenceTransformer(source or str(root / name), device="cpu", model_kwargs={"dtype": torch.float32})
    features = model.preprocess(TEXTS, prompt=model.prompts.get(model.default_prompt_name))
    record(root, name, model[0].model.eval(), features, sentence_embedding=model.encode(TEXTS))
    return model


def cross_encoder(root, name, source=None):
    model = CrossEncoder(source or str(root / name), device="cpu")
    record(root, name, model[0].model.eval(), model.preprocess(PAIRS), scores=model.predict(PAIRS))
    return model


def on_ids(root, name, kind, lengths):
    model = getattr(transformers, kind).from_pretrained(root / name).eval()
    ids = torch.randint(VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    record(root, name, model, {"input_ids": ids, "attention_mask": mask})


def old_checkpoint(folder, dtype):
    """Sharded and narrow, with a prefix, TensorFlow's names for norms, and a vocabulary in place of tokenizer.json."""
    prefix, tensors = json.loads((folder / "config.json").read_text())["model_type"], {}
    for name, values in load_file(folder / "model.safetensors").items():
        name = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        tensors[f"{prefix}.{name}"] = values.astype(dtype)
    shards = {name: f"model-0000{1 + place % 2}-of-00002.safetensors" for place, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard, {"format": "pt"})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": shards})
    pieces = json.loads((folder / "tokenizer.json").read_text())["model"]
    if pieces["type"] == "BPE":
        write_json(folder / "vocab.json", pieces["vocab"])
        (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in pieces["merges"]))
    else:
        (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in pieces["vocab"]))
    for name in ("model.safetensors", "tokenizer.json", "modules.json"):
        (folder / name).unlink()


def every_module(folder):
    random = np.random.default_rng(0)

    def weights(**shapes):
        return {name.replace("_", "."): random.normal(0, 0.2, shape).astype("f4") for name, shape in shapes.items()}

    modes = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    plain = {"activation_function": "torch.nn.modules.linear.Identity", "bias": False, "use_residual": True}
    write_modules(
        folder,
        ("Pooling", {"word_embedding_dimension": 32, **{f"pooling_mode_{mode}": True for mode in modes}}),
        ("Dense", {"in_features": 192, "out_features": 24}, weights(linear_weight=(24, 192), linear_bias=24)),
        (
            "Dense",
            {"in_features": 24, "out_features": 20, **plain},
            weights(linear_weight=(20, 24), residual_weight=(20, 24)),
        ),
        ("LayerNorm", {"dimension": 20}, weights(norm_weight=20, norm_bias=20)),
        ("Normalize", None),
    )
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 30, "do_lower_case": True})
    prompts = {"prompts": {"query": "Q: "}, "default_prompt_name": "query", "truncate_dim": 16}
    write_json(folder / "config_sentence_transformers.json", prompts)


def folders_to_export(root):
    for family in FAMILIES:
        write_model(root / family, family)
        write_model(root / f"{family}-cross", family, labels=3 if family == "distilbert" else 1)
    every_module(write_model(root / "modules", "roberta"))


def folders(root):
    folders_to_export(root)
    for family in FAMILIES:
        embedder(root, family)
        cross_encoder(root, f"{family}-cross")
    for family, dtype in (("bert", np.float16), ("roberta", ml_dtypes.bfloat16), ("mpnet", np.float32)):
        old_checkpoint(write_model(root / f"{family}-old", family), dtype)
        embedder(root, f"{family}-old")
    embedder(root, "modules")
    every_module(write_model(root / "unsaved", "bert"))
    SentenceTransformer(str(root / "unsaved")).save(str(root / "modules-saved"), create_model_card=False)
    embedder(root, "modules-saved")
    saved = CrossEncoder(str(root / "bert-cross"), activation_fn=torch.nn.Identity(), max_length=17)
    saved.save(str(root / "saved-cross"), create_model_card=False)
    cross_encoder(root, "saved-cross")
    cased = write_model(root / "cased")
    edit_json(cased / "tokenizer_config.json", do_lower_case=False, truncation_side="left")
    edit_json(cased / "config.json", hidden_act="gelu_new")
    embedder(root, "cased")
    write_model(root / "mpnet-long", "mpnet", longest=200, layers=1)
    on_ids(root, "mpnet-long", "AutoModel", [200, 1, 131])
    for name, head in (("tagger", "ForTokenClassification"), ("answerer", "ForQuestionAnswering")):
        write_model(root / name, labels=2, head=head)
        on_ids(root, name, f"AutoModel{head}", [5, 40, 1])
    embedder(root, "minilm", REAL["minilm"])
    cross_encoder(root, "ms-marco", REAL["ms-marco"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    root, part = Path(sys.argv[1]), sys.argv[2]
    with torch.no_grad():
        (folders if part == "usual" else folders_to_export)(root)
    exports(root, part)
