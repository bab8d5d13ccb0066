"""`python -m benchmarks.models.export MODEL FILE` writes a model's first output as ONNX, beside its config."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path

import torch

from measure.bench.peers.models import pytorch
from ragtune.files import replacing


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def export(name: str, path: Path) -> None:
    model = pytorch.load(name)
    model.set_attn_implementation("eager")  # The peers' optimisers know this form, and not the guards around SDPA.
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (getattr(model.config, "type_vocab_size", 0) > 1)]
    # The example is padded, and longer than a window, or the trace would leave those masks out.
    example = {name: torch.ones(2, 300, dtype=torch.int64) for name in names}
    example["attention_mask"][1, 200:] = 0
    axes = {name: {0: "batch", 1: "sequence"} for name in names}
    model.config.save_pretrained(path.parent)
    with replacing(path) as scratch, warnings.catch_warnings(action="ignore"), torch.no_grad():
        options = {"input_names": names, "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
        torch.onnx.export(FirstOutput(model, names).eval(), tuple(example.values()), scratch, **options)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
