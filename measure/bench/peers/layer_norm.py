"""Peers for layer_norm. Rows are independent, so the packed batch is one matrix."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    weight, bias = (torch.from_numpy(setting.constants[name]) for name in ("weight", "bias"))

    def prepare(piece: Piece) -> Call:
        x = torch.from_numpy(piece.arrays["x"])
        return functools.partial(torch.nn.functional.layer_norm, x, weight.shape, weight, bias, setting.operator.eps)

    yield Engine("layer_norm", ("packed",), prepare)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    step = node("LayerNormalization", ["x", "weight", "bias"], ["out"], epsilon=setting.operator.eps)
    graph = Graph([step], {"x": (np.float32, [1, None, setting.operator.features])}, setting.constants, setting.threads)
    yield Engine("LayerNormalization", ("packed",), lambda piece: graph.bind(piece.arrays, piece.arrays["x"].shape))
