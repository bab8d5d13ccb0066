"""The peer for an expression that no family knows: its statements as they are written, in PyTorch.

Someone who knows the operator may well do better, so its name says that it is general.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from ragtune.errors import RagtuneError
from ragtune.runtime.arrays import Array
from tuner.ops import program_of
from tuner.ops.ir import SEGMENT, Program, Tensor
from tuner.ops.samples import work_of

NAME = "general: the statements as written, a segment at a time"
_MOST_SEGMENTS = 50_000
_MOST_ELEMENTS = 1 << 27
"""Of one intermediate."""
_MOST_WORK = 1e12


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    from measure.bench.peers.torch_program import Segment, TorchProgram

    program = program_of(setting.operator)

    def prepare(piece: Piece) -> Call:
        arrays, translated = setting.arrays(piece), TorchProgram(program)
        lengths = {name: np.diff(arrays[name]) for name in program.offsets}
        extents = _extents(program, arrays)
        largest = max(np.prod([extents[dim] for dim in span], 0, float).max() for span in translated.spans)
        if (
            len(piece.lengths) > _MOST_SEGMENTS
            or largest > _MOST_ELEMENTS
            or work_of(program, lengths).sum() > _MOST_WORK
        ):
            raise RagtuneError("the batch is too large for the general peer")
        parts = {tensor.name: _parts(program, tensor, arrays[tensor.name], extents) for tensor in program.inputs}
        segments = [
            Segment(
                number,
                {dim: int(each[number]) for dim, each in extents.items()},
                {name: torch.from_numpy(each[number]) for name, each in parts.items()},
            )
            for number in range(len(piece.lengths))
        ]
        return lambda: translated(segments)

    yield Engine(NAME, ("ragged",), prepare)


def _extents(program: Program, arrays: dict[str, Array]) -> dict[str, Array]:
    """Each dimension's size in each segment."""
    sizes = {name: dim.size for name, dim in program.dims.items()}
    sizes |= {name: int(arrays[name]) for name in program.named_sizes}
    for tensor in program.inputs:
        if program.layout(tensor) != "flat":
            sizes |= zip(tensor.dims, arrays[tensor.name].shape, strict=True)
    count = len(arrays[program.offsets[0]]) - 1
    return {
        name: np.diff(arrays[dim.offsets]) if dim.offsets else np.full(count, sizes[name])
        for name, dim in program.dims.items()
    }


def _parts(program: Program, tensor: Tensor, array: Array, extents: dict[str, Array]) -> list[Array]:
    """Each segment's view of an input, without the axis `b`."""
    count = len(next(iter(extents.values())))
    if program.layout(tensor) == "shared":
        return [array] * count
    shapes = [[int(extents[dim][number]) for dim in tensor.dims if dim != SEGMENT] for number in range(count)]
    bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    flat = array.reshape(-1)
    return [flat[start:end].reshape(shape) for (start, end), shape in zip(bounds, shapes, strict=True)]
