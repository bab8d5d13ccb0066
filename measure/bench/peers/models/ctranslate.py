"""A BERT in CTranslate2."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine
from measure.bench.peers.models import pytorch
from measure.bench.peers.models.original import LAYOUTS, Original, Unsupported, feeds


def engine(original: Original, precision: str) -> Engine:
    config = pytorch.read_config(original.source)
    if config.model_type != "bert":
        raise Unsupported(f"it is set up only for BERT, and this is {config.model_type}")
    import ctranslate2

    def convert(folder: Path) -> None:
        model = pytorch.load(original.source)  # First, since this refuses pickled weights and the converter does not.
        try:
            ctranslate2.converters.TransformersConverter(original.source).convert(str(folder), force=True)
        except Exception as error:  # It needs more than the weights, such as a tokenizer.
            raise Unsupported(f"its converter fails: {str(error).strip()[:200]}") from None
        if pytorch.has_head(config):
            np.savez(
                folder / "head.npz", **{name: each.numpy() for name, each in model.classifier.state_dict().items()}
            )

    folder = original.converted("ctranslate2", convert)
    encoder = ctranslate2.Encoder(str(folder), compute_type=precision, intra_threads=original.threads)
    head = dict(np.load(folder / "head.npz")) if pytorch.has_head(config) else None

    def prepare(piece: Piece) -> Call:
        given = feeds(piece, dict.fromkeys(("input_ids", "token_type_ids"), np.int32))
        arrays = given["input_ids"], piece.lengths.astype(np.int32)
        types = given["token_type_ids"].tolist()

        def call() -> np.ndarray:
            output = encoder.forward_batch(*map(ctranslate2.StorageView.from_array, arrays), token_type_ids=types)
            if head is None:
                return np.asarray(output.last_hidden_state)
            logits: np.ndarray = np.asarray(output.pooler_output) @ head["weight"].T + head["bias"]
            return logits

        return call

    return Engine(precision, LAYOUTS, prepare)
