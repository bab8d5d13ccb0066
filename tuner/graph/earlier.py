"""The parameters of a model as release 0.1.0 stored them, for a result that a history brings from it."""

from __future__ import annotations

import numpy as np
import safetensors.numpy

from ragtune.runtime.steps import Steps
from tuner.graph.ir import Graph
from tuner.graph.passes import all_passes
from tuner.graph.writer import ExpressionWriter

_LATER_PASSES = ("pool_early",)


def earlier_parameters(graph: Graph, steps: Steps) -> bytes:
    """Without the later passes the calls are the same, though their values have other names.

    That is a guess, which the caller settles by the file's digests.
    """
    for each in all_passes():
        graph = graph if each.name in _LATER_PASSES else each.function(graph)
    kernels, tensors = [node for node in graph.nodes if node.op == "kernel"], {}
    for node, call in zip(kernels, steps.calls, strict=False):
        values = ExpressionWriter(node.attrs["body"]).arguments.values()
        own = (graph.parameters[name] for name in values if name in graph.parameters)
        names = (name for _, name in sorted(call.inputs.items()) if steps.values[name].rows is None)
        for name, array in zip(names, own, strict=False):
            tensors[name] = np.require(array, steps.values[name].dtype, "C")
    return bytes(safetensors.numpy.save(tensors))
