"""A model on a simulated accelerator or an emulated board, which has time for only a few tokens."""

from __future__ import annotations

import math

import numpy as np
import safetensors.numpy

from ragtune.runtime.steps import Steps
from wire.assembly import ModelGraph

_WORK = 1.2e9
"""Multiply-adds for a check, and for a timing: about ten seconds of simulation."""
_FEWEST_TOKENS = 32


def affordable_tokens(graph: ModelGraph, emulated_work: float | None) -> int | None:
    """None where whole batches are affordable."""
    calls, values = graph.steps.calls, graph.steps.values
    if graph.steps.offloaded:
        work, weights = _WORK, [call.inputs["weight"] for call in calls if call.accelerator]
    elif emulated_work:
        products = (call for call in calls if "linear" in call.label and values[call.output].rows == "T")
        work, weights = emulated_work, [name for call in products for name in call.reads if values[name].rows is None]
    else:
        return None
    return max(int(work / max(sum(math.prod(values[name].sizes) for name in weights), 1)), _FEWEST_TOKENS)


def first_probes(probes: bytes, steps: Steps, tokens: int) -> bytes:
    """The sequences that fit, which are the shortest."""
    tensors = safetensors.numpy.load(probes)
    offsets = tensors["input/offsets"]
    count = max(int(np.searchsorted(offsets, tokens, "right")) - 1, 1)
    values = {f"input/{one.name}": one.name for one in steps.inputs}
    values |= {f"{kind}/{name}": value for name, value in steps.outputs.items() for kind in ("output", "sensitive")}
    for name in values.keys() & tensors.keys():
        tensors[name] = tensors[name][: offsets[count] if steps.values[values[name]].rows == "T" else count]
    return bytes(safetensors.numpy.save(tensors | {"input/offsets": offsets[: count + 1]}))
