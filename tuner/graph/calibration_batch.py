"""From a user's calibration samples to one checked batch of a model's inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ragtune.calibration import Samples
from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from ragtune.runtime.model_inputs import prepare
from ragtune.runtime.steps import Steps
from ragtune.runtime.text import TextCodec
from tuner.graph.frontends import Imported
from tuner.graph.ir import TOKENS

MOST_TOKENS = 8192
"""Scales settle long before this. Of more, sequences are taken evenly from the whole file."""


def calibration_batch(samples: Samples, imported: Imported, steps: Steps) -> dict[str, Array]:
    """`steps` are those of the model at any precision."""
    names = [each.name for each in steps.inputs]
    arrays: dict[str, Any] = samples.arrays
    if samples.texts:
        tokens = _tokens(samples.texts[:: math.ceil(len(samples.texts) / MOST_TOKENS)], imported)
        arrays = {name: values for name, values in tokens.items() if name in (*names, "offsets")}
    try:
        tensors, offsets = prepare(steps, arrays)
    except InputError as error:
        raise InputError(f"in the calibration samples, {error}") from None
    lengths = np.diff(offsets)
    if not lengths.any():
        raise InputError("the calibration samples have no tokens")
    kept = np.zeros(len(lengths), bool)
    kept[np.flatnonzero(lengths)[:: math.ceil(offsets[-1] / MOST_TOKENS)]] = True
    batch = {name: tensors[name][kept.repeat(lengths) if steps.values[name].rows == TOKENS else kept] for name in names}
    return batch | {"offsets": np.concatenate([[0], lengths[kept].cumsum()])}


def _tokens(texts: Sequence[tuple[str, ...]], imported: Imported) -> dict[str, Array]:
    if imported.text is None or imported.tokenizer is None:
        raise InputError("this model came with no tokenizer, so calibrate it with an .npz file of its packed inputs")
    return TextCodec(imported.text, imported.tokenizer).samples(texts)
