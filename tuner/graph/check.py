"""Checking a compiled model against its original.

The original is run once, where the model is imported. Its inputs and outputs, the probes, are all that a board needs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors
import safetensors.numpy

from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.arrays import Array
from ragtune.runtime.text_answers import normalized
from tuner.graph.evaluate import evaluate
from tuner.graph.passes import run_passes

if TYPE_CHECKING:
    from ragtune.runtime.model import Model
    from tuner.graph.frontends import Imported

MOST_ERROR = 1e-4
"""In float32. For an output with values above `_USUAL_SIZE` it grows with them, as rounding does."""
LEAST_COSINE = {"bfloat16": 0.99, "int8": 0.9}
"""Of the worst row. These tell a broken model from a rounded one; they do not promise that it is good enough."""

_USUAL_SIZE = 10.0
_SENSITIVE = 0.1
_SENSITIVE_SLACK = 20
"""A few tokens of some models magnify rounding so much that no two float32 programs agree on them within the bound.

Where NumPy's float32 is off by that share of the bound, a row may be off by this many bounds.
"""
_FLIPPED = 0.02
"""In an output with such rows, a lower precision turns a few tokens into wholly others. This share is not judged."""
_NARROWEST_VECTOR = 16
_TINY = 1e-300


@dataclass(frozen=True)
class Agreement:
    reference: str
    """What gave the expected outputs."""
    error: float
    """The largest difference in any output."""
    least_cosine: float


class WrongModel(RagtuneError):
    """A compiled model does not give what its original does."""


def make_probes(upload: Path, imported: Imported, lengths: Sequence[int] = ()) -> bytes:
    """Seeded inputs and the original's outputs, as safetensors. `lengths` are the workload's, if it has any."""
    from tuner.graph.original import run_original
    from tuner.graph.samples import sample_inputs

    inputs = sample_inputs(imported, lengths)
    reference, outputs = run_original(upload, imported, inputs)
    for name, values in outputs.items():
        if not np.isfinite(values).all():
            raise InputError(f"the original's {name} holds NaN or infinity ({reference}), so nothing can be checked")
    tensors = {f"input/{name}": values for name, values in inputs.items()}
    tensors |= {f"output/{name}": values.astype(np.float32) for name, values in outputs.items()}
    tensors |= {f"sensitive/{name}": rows for name, rows in _sensitive_rows(imported, inputs).items() if rows.any()}
    tensors["reference"] = np.frombuffer(reference.encode(), np.uint8)
    return bytes(safetensors.numpy.save({name: np.ascontiguousarray(values) for name, values in tensors.items()}))


def _sensitive_rows(imported: Imported, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """This does not look at the original, so a wrong import cannot widen its own bound."""
    graph = run_passes(imported.graph, until="remove_padding")
    exact, rounded = (evaluate(graph, inputs, inputs["offsets"], floats=each) for each in (np.float64, np.float32))
    return {
        name: np.abs(rounded[name] - values).reshape(len(values), -1).max(1) > _SENSITIVE * _float32_bound(values)
        for name, values in exact.items()
    }


def _float32_bound(values: Array) -> float:
    return MOST_ERROR * max(1.0, float(np.abs(values).max()) / _USUAL_SIZE)


def check_model(model: Model, probes: bytes, precision: str | None = "float32") -> Agreement:
    """Compare every output, on every token. Raises `WrongModel`, with the output and by how much it is off.

    Without a precision it sets no bound: a mix of them is judged on the user's texts.
    """
    try:
        tensors = safetensors.numpy.load(probes)
        reference = tensors["reference"].tobytes().decode()
    except (safetensors.SafetensorError, KeyError) as damage:
        raise InputError(f"the model's probes are damaged: {damage}") from None
    inputs, expected, sensitive = (
        {name.removeprefix(prefix): values for name, values in tensors.items() if name.startswith(prefix)}
        for prefix in ("input/", "output/", "sensitive/")
    )
    if set(expected) != set(model.outputs):
        raise WrongModel(f"the model gives {', '.join(model.outputs)}, but the original {', '.join(sorted(expected))}")
    results = model(**inputs, output=model.outputs)
    errors, cosines = [], []
    for name, found in zip(model.outputs, results, strict=True):
        error, cosine = _compare(f"{name}, against {reference},", found, expected[name], precision, sensitive.get(name))
        errors.append(error)
        cosines.append(cosine)
    return Agreement(reference, max(errors), min(cosines))


def _compare(
    what: str, found: Array, wanted: Array, precision: str | None, sensitive: Array | None
) -> tuple[float, float]:
    if found.shape != wanted.shape:
        raise WrongModel(f"{what} has shape {found.shape} in place of {wanted.shape}")
    if not np.isfinite(found).all():
        raise WrongModel(f"{what} holds NaN or infinity")
    found, wanted = (values.reshape(len(values), -1).astype(np.float64) for values in (found, wanted))
    differences, size = np.abs(found - wanted).max(1), float(np.abs(wanted).max())
    # The direction of a few logits says little: one near 0 may change its sign by rounding alone.
    is_vector = wanted.shape[1] >= _NARROWEST_VECTOR
    cosines = _cosines(found, wanted) if is_vector else np.ones(len(found))
    if precision == "float32":
        allowed = _float32_bound(wanted)
        slack = 1 if sensitive is None else np.where(sensitive, _SENSITIVE_SLACK, 1)
        _check_differences(what, differences[differences > allowed * slack], allowed, precision)
    elif precision:
        spared = 0 if sensitive is None else int(_FLIPPED * len(found))
        least = LEAST_COSINE[precision]
        if (cosine := np.sort(cosines)[spared]) < least:
            raise WrongModel(f"{what} has a cosine of {cosine:.4f}; the least allowed in {precision} is {least}")
        # A cosine does not see a wrong scale.
        allowed = max(1.0, size) * math.sqrt(1 - least**2) * (2 if is_vector else 1)
        _check_differences(what, np.sort(differences)[: len(found) - spared], allowed, precision)
    return float(differences.max()), float(cosines.min())


def _check_differences(what: str, differences: Array, allowed: float, precision: str) -> None:
    if (error := differences.max(initial=0)) > allowed:
        raise WrongModel(f"{what} is off by {error:.3g}; the most allowed in {precision} is {allowed:.3g}")


def _cosines(found: Array, wanted: Array) -> Array:
    """Equal rows agree, even if they are zeros."""
    products = normalized(found, _TINY) * normalized(wanted, _TINY)
    return np.where((found == wanted).all(1), 1.0, products.sum(1))
