"""The bytes that any kernel must move for a batch: what it reads of each input, once, and its results."""

from __future__ import annotations

import numpy as np

from tuner.ops import ir
from tuner.ops.ir import SEGMENT, Program, Tensor
from tuner.ops.samples import Lengths, bytes_of, dtype_of, elements, with_room_for

_PACKED_BYTES = {"bfloat16": 2, "int8": 1}
"""Of a weight that is bound at this precision."""


def moved_bytes(program: Program, lengths: Lengths) -> float:
    read = sum(_bytes_read(program, tensor, lengths) for tensor in program.inputs)
    return read + sum(_bytes_written(program, result, lengths) for result in program.results)


def _bytes_written(program: Program, result: Tensor, lengths: Lengths) -> float:
    value = next(each.value for each in program.statements if each.target == result)
    if isinstance(value, ir.Scatter) and not value.adds:
        return float(elements(program, value.indices, lengths).sum()) * dtype_of(result).itemsize
    return bytes_of(program, result, lengths)


def weight_bytes(program: Program, lengths: Lengths) -> float:
    """Of the weights alone."""
    return sum(_bytes_read(program, tensor, lengths) for tensor in program.inputs if program.is_constant(tensor.name))


def _bytes_read(program: Program, tensor: Tensor, lengths: Lengths) -> float:
    program = with_room_for(program, lengths)
    reads = [node for node in program.nodes() if isinstance(node, ir.Read) and node.tensor == tensor.name]
    share = max((_share_read(program, tensor, read, lengths) for read in reads), default=0.0)
    is_matrix = program.is_constant(tensor.name) and len(set(tensor.dims) - {SEGMENT}) > 1
    if is_matrix and not any(ir.is_gather(subscript) for read in reads for subscript in read.subscripts):
        itemsize = dtype_of(tensor).itemsize
        share *= min(_PACKED_BYTES.get(program.precision, itemsize), itemsize) / itemsize
    return share * bytes_of(program, tensor, lengths) * (tensor.bits or 8) / 8


def _share_read(program: Program, tensor: Tensor, read: ir.Read, lengths: Lengths) -> float:
    """Only some rows of a table are looked up, and an empty segment needs no weights of its own."""
    layout, share = program.layout(tensor), 1.0
    for dim, subscript in zip(tensor.dims, read.subscripts, strict=True):
        if dim == SEGMENT:
            is_used = sum(lengths.values()) > 0
            share *= np.count_nonzero(is_used) / max(np.size(is_used), 1)
        elif subscript != ir.Index(dim):
            indices = sorted(ir.free_indices(subscript))
            rows, lookups = elements(program, [dim], lengths), elements(program, indices, lengths)
            if layout == "shared":
                differs_by_segment = ir.is_gather(subscript) or SEGMENT in indices
                rows = rows[:1]
                lookups = np.array([lookups.sum() if differs_by_segment else lookups.max(initial=0)])
            if isinstance(subscript, ir.Read) and (pages := program.tensor(subscript.tensor).pages):
                lookups = lookups / pages[1]
            elif ir.is_gather(subscript):  # Sample indices are drawn evenly, so some rows are drawn twice.
                lookups = rows * (1 - (1 - 1 / np.maximum(rows, 1)) ** lookups)
            share *= float(np.minimum(lookups, rows).sum() / max(rows.sum(), 1))
    return share
