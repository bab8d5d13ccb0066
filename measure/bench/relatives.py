"""A kernel of a related operator, run on the same values: with its keys contiguous, or its inputs in another dtype."""

from __future__ import annotations

from dataclasses import replace

from measure.bench.implementation import Implementation, Prepared, of_kernel
from measure.bench.layouts import RaggedBatch
from measure.bench.pages import contiguous
from ragtune import Kernel
from ragtune.operators import Attention, Operator, PagedAttention
from tuner.ops import program_of
from tuner.ops.ir import TOLERANCES
from tuner.ops.samples import aligned_empty, dtype_of


def of_relative(kernel: Kernel, operator: Operator) -> Implementation:
    """It takes batches of `operator`, and converts them untimed."""
    own = kernel.manifest.operator

    def prepare(batch: RaggedBatch) -> Prepared:
        is_unpaged = isinstance(operator, PagedAttention) and isinstance(own, Attention)
        arrays = contiguous(batch.arrays) if is_unpaged else dict(batch.arrays)
        for tensor in program_of(own).inputs:
            if (given := arrays.get(tensor.name)) is not None and given.dtype != dtype_of(tensor):
                arrays[tensor.name] = aligned_empty(given.shape, dtype_of(tensor))
                arrays[tensor.name][...] = given
        return of_kernel(kernel)(replace(batch, arrays=arrays))

    return prepare


def tolerance_of(kernel: Kernel, operator: Operator) -> float:
    """Against a kernel of `operator`. Inputs that were rounded for this one add their own error."""
    program = program_of(kernel.manifest.operator)
    if kernel.manifest.operator == operator:
        return program.tolerance
    return max(program.tolerance, *(TOLERANCES[each.dtype] for each in program.inputs if not each.is_integer))
