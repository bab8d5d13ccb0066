"""A model in transformers' own class."""

from __future__ import annotations

from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine
from measure.bench.peers.models.original import LAYOUTS, Original, feeds


def read_config(source: str) -> Any:
    import transformers

    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


def has_head(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def load(source: str) -> Any:
    """Its first output is the logits if it classifies sequences, and otherwise the hidden states."""
    import torch
    import transformers

    classifies = has_head(read_config(source))
    kind = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
    model = kind.from_pretrained(source, trust_remote_code=False, use_safetensors=True, dtype=torch.float32).eval()
    if not classifies and getattr(model, "pooler", None):
        model.pooler = None
    return model


def engine(original: Original, precision: str) -> Engine:
    import torch

    torch.set_num_threads(original.threads)
    model = load(original.source)

    def prepare(piece: Piece) -> Call:
        given = feeds(piece, dict.fromkeys([*piece.arrays, *["attention_mask"] * piece.is_padded], np.int64))
        tensors = {name: torch.from_numpy(values) for name, values in given.items()}
        return torch.inference_mode()(lambda: model(**tensors)[0])  # type: ignore[no-any-return]

    return Engine("transformers", LAYOUTS, prepare)
