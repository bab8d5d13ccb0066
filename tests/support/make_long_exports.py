"""Exports of tiny random models that take long sequences. A child, since PyTorch must not share a process with TVM."""

import sys
from pathlib import Path

import torch
import transformers

from tests.support.make_exports import IDS, MASK, Call, export

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "pad_token_id": 0}
SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": 8192, "initializer_range": 0.2}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "modernbert": transformers.ModernBertConfig(**SIZES, local_attention=128, cls_token_id=1, sep_token_id=2),
    "qwen3": transformers.Qwen3Config(**SIZES, num_key_value_heads=2, head_dim=16, use_cache=False),
}


def make(path, family, exporter):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(CONFIGS[family], attn_implementation="sdpa")

    def run(parts, ids, mask):
        hidden = parts.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return hidden, hidden[:, 0]

    inputs = {"input_ids": IDS, "attention_mask": MASK}
    export(path, exporter, Call(run, model=model), inputs, ["last_hidden_state", "first"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[2:]:
        (Path(sys.argv[1]) / name).mkdir()
        make(Path(sys.argv[1]) / name / "model.onnx", *name.split("_"))
