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
    max_position_embeddings type_vocab_size pad_token_id relative_attention_num_buckets id2label num_labels
    dim n_layers n_heads hidden_dim activation"""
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


def run(folder: Path, model_type: str, head: str) -> None:
    import safetensors.torch
    import torch
    import transformers

    given = json.loads((folder / "config.json").read_bytes())
    settings = {key: given[key] for key in _SETTINGS.split() if given.get(key) is not None}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    kind = getattr(transformers, type(config).__name__.removesuffix("Config") + (f"For{head}" if head else "Model"))
    state: dict[str, torch.Tensor] = {}
    for path in folder.glob("*.safetensors"):
        state |= safetensors.torch.load_file(path)
    model = kind.from_pretrained(None, config=config, state_dict=state).float().eval()

    with np.load(folder / "inputs.npz") as arrays:
        inputs = dict(arrays)
    lengths = np.diff(inputs.pop("offsets")).tolist()
    sequences = {name: torch.from_numpy(values).split(lengths) for name, values in inputs.items()}
    outputs: dict[str, list[torch.Tensor]] = {}
    step = max(_PADDED_TOKENS // max(lengths), 1)
    for start in range(0, len(lengths), step):
        part = slice(start, start + step)
        batch = {name: torch.nn.utils.rnn.pad_sequence(list(rows[part]), True) for name, rows in sequences.items()}
        mask = torch.arange(max(lengths[part])) < torch.tensor(lengths[part])[:, None]
        with torch.no_grad():
            result = model(**batch, attention_mask=mask.long(), output_hidden_states=True)
        outputs.setdefault("last_hidden_state", []).append(result.hidden_states[-1][mask])
        for name in {"logits", "start_logits", "end_logits"} & result.keys():
            outputs.setdefault(name, []).append(
                result[name] if head == "SequenceClassification" else result[name][mask]
            )
    np.savez(folder / "outputs.npz", **{name: torch.cat(parts).numpy() for name, parts in outputs.items()})
    print(f"transformers {transformers.__version__} ({kind.__name__})")


if __name__ == "__main__":
    if (files := Path(sys.argv[1], "tokenizer")).exists():
        (files / "tokens.json").write_text(json.dumps(tokenise(files)))
    if sys.argv[2:]:
        run(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
