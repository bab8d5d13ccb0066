"""A child that runs transformers' own class for a model: python original_transformers.py FOLDER TYPE HEAD.

The folder has config.json, safetensors and inputs.npz, and gets outputs.npz. The last line printed names what was run.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np

# Anything else in a configuration could choose code to load, or other files to read.
_SETTINGS = """vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size hidden_act layer_norm_eps
    max_position_embeddings type_vocab_size pad_token_id relative_attention_num_buckets id2label num_labels
    dim n_layers n_heads hidden_dim activation"""
_PADDED_TOKENS = 1024


def main(folder: Path, model_type: str, head: str) -> None:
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
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
