"""A model on a simulated accelerator, which has time for only a few tokens."""

from __future__ import annotations

import numpy as np
import safetensors.numpy

from ragtune.runtime.steps import Steps
from wire.assembly import ModelGraph

_WORK = 1.2e9
"""Multiply-adds for a check, and for a timing: about ten seconds of simulation."""
_FEWEST_TOKENS = 32


def affordable_tokens(graph: ModelGraph) -> int:
    values = graph.steps.values
    weights = (values[call.inputs["weight"]].sizes for call in graph.steps.calls if call.accelerator)
    return max(int(_WORK / sum(map(np.prod, weights))), _FEWEST_TOKENS)


def first_probes(probes: bytes, steps: Steps, tokens: int) -> bytes:
    """The sequences that fit, which are the shortest."""
    tensors = safetensors.numpy.load(probes)
    offsets = tensors["input/offsets"]
    count = max(int(np.searchsorted(offsets, tokens, "right")) - 1, 1)
    values = {f"input/{one.name}": one.name for one in steps.inputs}
    values |= {f"output/{name}": value for name, value in steps.outputs.items()}
    for name in values.keys() & tensors.keys():
        tensors[name] = tensors[name][: offsets[count] if steps.values[values[name]].rows == "T" else count]
    return bytes(safetensors.numpy.save(tensors | {"input/offsets": offsets[: count + 1]}))
