"""A program's arguments, as a bundle's manifest states them."""

from __future__ import annotations

from ragtune.runtime.manifest import Argument, Signature
from tuner.backends.cpu.plan import Plan
from tuner.lowering.algebra import extent_of
from tuner.ops.ir import SEGMENT, Program, Tensor


def sizes_of(program: Program) -> list[str]:
    """The dimensions whose sizes are known only at the call."""
    return [dim.name for dim in program.dims.values() if dim.typical]


def signature_of(plan: Plan) -> Signature:
    program = plan.program

    def argument(tensor: Tensor) -> Argument:
        return Argument.model_validate(
            {
                "name": tensor.name,
                "dtype": tensor.dtype,
                "layout": program.layout(tensor),
                "dims": [extent_of(program.dims[name]) for name in tensor.dims if name != SEGMENT],
                "constant": plan.is_constant(tensor.name),
            }
        )

    return Signature(
        inputs=tuple(map(argument, program.inputs)),
        offsets=program.offsets,
        outputs=tuple(argument(program.tensor(name)) for name in program.outputs),
        segments=program.segments,
    )
