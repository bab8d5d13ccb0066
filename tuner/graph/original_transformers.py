"""A child that runs transformers' own classes for a model: python original_transformers.py FOLDER [TYPE HEAD].

With TYPE, the folder has config.json, safetensors and inputs.npz, and gets outputs.npz. The last line printed names
what was run. If it has a folder `tokenizer`, with a tokenizer's files and texts.json, that gets tokens.json.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

# Anything else in a configuration could choose code to load, or other files to read.
_SETTINGS = """vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size hidden_act layer_norm_eps
    max_position_embeddings type_vocab_size pad_token_id id2label num_labels tie_word_embeddings
    dim n_layers n_heads hidden_dim activation
    rope_parameters rope_scaling rope_theta global_rope_theta local_rope_theta rope_local_base_freq
    layer_types sliding_window local_attention global_attn_every_n_layers sliding_window_pattern use_sliding_window
    max_window_layers is_causal use_bidirectional_attention num_key_value_heads head_dim query_pre_attn_scalar
    hidden_activation norm_eps rms_norm_eps norm_bias attention_bias mlp_bias decoder_bias final_logit_softcapping
    classifier_pooling classifier_activation classifier_bias token_classification_bias
    d_model d_kv d_ff num_layers num_heads layer_norm_epsilon feed_forward_proj dense_act_fn is_gated_act
    relative_attention_num_buckets relative_attention_max_distance
    embedding_size position_biased_input relative_attention max_relative_positions position_buckets pos_att_type
    norm_rel_ebd share_att_key conv_kernel_size conv_groups conv_act pooler_hidden_size pooler_hidden_act legacy"""
# Where null means something else than the default.
_NULLABLE = {
    "pad_token_id": ("modernbert", "gemma3_text"),
    "num_key_value_heads": ("qwen2", "qwen3"),
    "sliding_window": ("qwen2", "qwen3"),
}
# transformers reads the weights of nomic-bert by its authors' names, but not the settings.
_NOMIC_NAMES = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "max_position_embeddings": "n_positions",
    "rope_theta": "rotary_emb_base",
}
_CLASSES = {"T5Model": "T5EncoderModel"}
_HIDDEN_KEYS = "hidden_keys"
_PADDED_TOKENS = 1024


def tokenise(folder: Path) -> dict[str, Any]:
    import transformers

    if int(transformers.__version__.split(".")[0]) < 5:
        return {"excuse": "transformers tokenises otherwise before 5.0"}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        order = json.loads((folder / "texts.json").read_bytes())
        texts, found = order["texts"], {}
        for name, inputs in (("texts", [texts]), ("pairs", [texts, texts[::-1]])):
            tokens = tokenizer(*inputs, truncation="longest_first", max_length=order["max_length"])
            types = tokens.get("token_type_ids") or [[0] * len(ids) for ids in tokens["input_ids"]]
            found[name] = {"input_ids": tokens["input_ids"], "token_type_ids": types}
    except Exception as error:  # A class may need a file or a package that is not here.
        return {"excuse": f"transformers could not use the tokenizer: {type(error).__name__}"}
    return {"class": type(tokenizer).__name__, **found}


def _load(folder: Path, model_type: str, head: str) -> Any:
    import safetensors.torch
    import torch
    import transformers

    given = json.loads((folder / "config.json").read_bytes())
    if model_type == "nomic_bert":
        given = {name: given.get(theirs) for name, theirs in _NOMIC_NAMES.items()} | given
    settings = {key: given[key] for key in _SETTINGS.split() if given.get(key) is not None}
    settings |= {key: given[key] for key, types in _NULLABLE.items() if key in given and model_type in types}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    name = type(config).__name__.removesuffix("Config") + (f"For{head}" if head else "Model")
    state: dict[str, torch.Tensor] = {}
    for path in folder.glob("*.safetensors"):
        state |= safetensors.torch.load_file(path)
    if model_type in ("llama", "qwen2", "qwen3", "t5") and not head:
        # Their bare classes do not know the prefix of a checkpoint for question answering or, in T5, for tagging.
        state = {key.removeprefix("transformer."): tensor for key, tensor in state.items()}
    kind = getattr(transformers, _CLASSES.get(name, name))
    return kind.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32).float().eval()


def run(folder: Path, model_type: str, head: str) -> None:
    import torch
    import transformers

    model, states = _load(folder, model_type, head), []
    model.base_model.register_forward_hook(lambda module, operands, result: states.append(result[0]))
    with np.load(folder / "inputs.npz") as arrays:
        inputs = dict(arrays)
    lengths = np.diff(inputs.pop("offsets")).tolist()
    sequences = {name: torch.from_numpy(values).split(lengths) for name, values in inputs.items()}
    # A decoder's classifier finds the last token by the padding's id, so without such an id nothing is padded.
    pad_id = getattr(model.config, "pad_token_id", None)
    can_pad = pad_id is not None and pad_id >= 0
    fillers = {"input_ids": pad_id if can_pad else 0}
    step = max(_PADDED_TOKENS // max(lengths), 1) if can_pad else 1
    outputs: dict[str, list[torch.Tensor]] = {}
    for start in range(0, len(lengths), step):
        part = slice(start, start + step)
        batch = {
            name: torch.nn.utils.rnn.pad_sequence(list(rows[part]), True, fillers.get(name, 0))
            for name, rows in sequences.items()
        }
        real = torch.arange(max(lengths[part])) < torch.tensor(lengths[part])[:, None]
        seen = real & (batch.pop(_HIDDEN_KEYS) == 0) if _HIDDEN_KEYS in batch else real
        with torch.no_grad():
            result = model(**batch, attention_mask=seen.long())
        outputs.setdefault("last_hidden_state", []).append(states.pop()[real])
        for name in {"logits", "start_logits", "end_logits"} & result.keys():
            outputs.setdefault(name, []).append(
                result[name] if head == "SequenceClassification" else result[name][real]
            )
    np.savez(folder / "outputs.npz", **{name: torch.cat(parts).numpy() for name, parts in outputs.items()})
    print(f"transformers {transformers.__version__} ({type(model).__name__})")


if __name__ == "__main__":
    if (files := Path(sys.argv[1], "tokenizer")).exists():
        (files / "tokens.json").write_text(json.dumps(tokenise(files)))
    if sys.argv[2:]:
        run(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
