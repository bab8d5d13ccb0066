"""A program's arguments, as a bundle's manifest states them."""

from __future__ import annotations

from ragtune.runtime.manifest import Argument, Signature
from tuner.lowering.algebra import extent_of
from tuner.ops.ir import SEGMENT, Program, Tensor


def sizes_of(program: Program) -> list[str]:
    """The dimensions whose sizes are known only at the call."""
    return [dim.name for dim in program.dims.values() if dim.typical]


def signature_of(program: Program) -> Signature:
    def argument(tensor: Tensor) -> Argument:
        dims = [program.dims[name] for name in tensor.dims if name != SEGMENT]
        return Argument.model_validate(
            {
                "name": tensor.name,
                "dtype": tensor.dtype,
                "layout": "triangle" if any(dim.upto for dim in dims) else program.layout(tensor),
                "index_into": tensor.index_into and extent_of(program.dims[tensor.index_into]),
                "dims": list(map(extent_of, dims)),
                "constant": program.is_constant(tensor.name),
                "skip": tensor.skip,
                "pages": tensor.pages and (program.dims[tensor.pages[0]].offsets, tensor.pages[1]),
                "bits": tensor.bits,
                "updated": tensor.name in program.outputs and program.is_updated(tensor),
            }
        )

    return Signature(
        inputs=tuple(map(argument, program.inputs)),
        offsets=program.offsets,
        outputs=tuple(argument(program.tensor(name)) for name in program.outputs),
        sizes=tuple(sizes_of(program)),
        segments=program.segments,
        one_matrix=program.one_matrix,
        returns_tuple=program.returns_tuple,
    )
