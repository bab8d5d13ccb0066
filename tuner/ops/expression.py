"""A user's expression, as a program."""

from __future__ import annotations

from ragtune.errors import InputError
from ragtune.operators import CallSize, Expression, Indices
from tuner.ops.ir import Dim, Program, Tensor
from tuner.ops.parser import parse_program, shape_problem


def expression_program(operator: Expression) -> Program:
    dims = {name: dim_of(name, given) for name, given in operator.dims.items()}
    inputs = []
    for name, given in operator.inputs.items():
        if isinstance(given, Indices):
            tensor = Tensor(name, given.dims, "int64", given.index_into)
        else:
            tensor = Tensor(name, given, operator.dtype)
        if problem := shape_problem(tensor.dims, dims):
            raise InputError(f"inputs.{name}: {problem}")
        if tensor.index_into and tensor.index_into not in dims:
            raise InputError(f"inputs.{name}: index_into must be one of {', '.join(dims)}, not {tensor.index_into}")
        inputs.append(tensor)
    precision = operator.precision or operator.dtype
    program = parse_program(list(dims.values()), inputs, operator.compute, dtype=operator.dtype, precision=precision)

    shaped = {name for tensor in inputs if program.layout(tensor) != "flat" for name in tensor.dims}
    for dim in dims.values():
        if dim.typical and dim.name not in shaped:
            raise InputError(
                f"dims.{dim.name}: its size comes from the call, so an input that is not flat must have it"
            )
    for number, statement in enumerate(program.statements):
        target = statement.target
        if target.name in program.outputs and program.layout(target) == "shared":
            raise InputError(
                f"compute[{number}]: the result needs a ragged dimension, or else one slice for each "
                f"segment, as in {target.name}[{','.join(('b', *target.dims))}]"
            )
    return program


def dim_of(name: str, given: int | str | CallSize) -> Dim:
    if isinstance(given, CallSize):
        return Dim(name, typical=given.typical)
    return Dim(name, size=given) if isinstance(given, int) else Dim(name, offsets=given)
