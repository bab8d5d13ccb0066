"""Run a small ONNX graph with as little overhead as ONNX Runtime allows."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from measure.bench.peers.engine import Call
from ragtune.runtime.arrays import Array
from tuner.ops.samples import aligned_empty

node = helper.make_node
_NOWHERE = np.empty(1)
"""An output with no elements needs an address too."""

Kind = tuple[type, Sequence[int | None]]
"""An input's element type and shape, with None for a size that varies."""


def open_session(model: bytes | Path, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class Graph:
    """Weights are initializers, so the session packs them once. It opens at the first `bind`."""

    def __init__(
        self,
        nodes: Sequence[Any],
        inputs: Mapping[str, Kind],
        weights: Mapping[str, Array],
        threads: int,
        outputs: Sequence[str] = ("out",),
        integer_outputs: Collection[str] = (),
    ) -> None:
        self._nodes, self._inputs, self._weights = nodes, inputs, weights
        self._threads, self._outputs, self._integer_outputs = threads, outputs, integer_outputs

    @functools.cached_property
    def _session(self) -> Any:
        def declare(name: str, dtype: type, shape: Sequence[int | None] | None) -> Any:
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

        graph = helper.make_graph(
            self._nodes,
            "peer",
            [declare(name, *kind) for name, kind in self._inputs.items()],
            [declare(name, np.int64 if name in self._integer_outputs else np.float32, None) for name in self._outputs],
            [numpy_helper.from_array(np.ascontiguousarray(array), name) for name, array in self._weights.items()],
        )
        newest = any(step.op_type == "Attention" for step in self._nodes)
        opsets = [helper.make_opsetid("", 23 if newest else 20), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return open_session(model.SerializeToString(), self._threads)

    def bind(self, inputs: Mapping[str, Array], shape: Sequence[int], cuts: Sequence[int] = ()) -> Call:
        """A call that converts and allocates nothing. With several outputs, `cuts` are their rows in the result."""
        out = aligned_empty(shape, np.dtype(np.float32))
        return self.bind_to(inputs, dict(zip(self._outputs, np.split(out, cuts), strict=True)), out)

    def bind_to(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], result: Any) -> Call:
        """A call that writes to `outputs`, which may be inputs too, and gives `result`."""
        binding = self._session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for name, part in outputs.items():
            binding.bind_output(name, "cpu", 0, part.dtype.type, part.shape, part.ctypes.data or _NOWHERE.ctypes.data)
        run = self._session.run_with_iobinding

        def call(_alive: object = (inputs, outputs)) -> Any:
            run(binding)
            return result

        return call
