"""A user's expression, as a program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ragtune.errors import InputError
from ragtune.operators import CallSize, Expression, Indices, Output, TypedInput
from tuner.ops.ir import SEGMENT, Dim, Program, Scatter, Tensor
from tuner.ops.parser import Result, parse_program, shape_problem


def expression_program(operator: Expression) -> Program:
    dims = {name: dim_of(name, given) for name, given in operator.dims.items()}
    inputs = [_input(name, given, operator.dtype) for name, given in operator.inputs.items()]
    for tensor in inputs:
        if problem := shape_problem(tensor.dims, dims) or _index_problem(tensor, dims):
            raise InputError(f"inputs.{tensor.name}: {problem}")
    program = parse_program(
        list(dims.values()),
        inputs,
        operator.compute,
        dtype=operator.dtype,
        precision=operator.precision or operator.dtype,
        results=_results(operator),
    )
    scattered = {name for each in program.statements if isinstance(each.value, Scatter) for name in each.target.dims}
    for name in program.named_sizes:
        if name not in scattered:
            raise InputError(f"dims.{name}: its size comes from the call, so an input that is not flat must have it")
        if name in (*operator.inputs, "out", "stream"):
            raise InputError(f"dims.{name}: the call takes its size by this name, which another argument has")
    return replace(program, returns_tuple=operator.outputs is not None)


def dim_of(name: str, given: int | str | CallSize) -> Dim:
    if isinstance(given, CallSize):
        return Dim(name, typical=given.typical)
    return Dim(name, size=given) if isinstance(given, int) else Dim(name, offsets=given)


def typed_tensor(name: str, dims: tuple[str, ...], dtype: str) -> Tensor:
    return Tensor(name, dims, "int8", bits=4) if dtype == "int4" else Tensor(name, dims, dtype)


def _input(name: str, given: tuple[str, ...] | Indices | TypedInput, dtype: str) -> Tensor:
    if isinstance(given, Indices):
        pages = (given.pages.of, given.pages.size) if given.pages else None
        return Tensor(name, given.dims, "int64", given.index_into, given.skip, pages)
    if isinstance(given, TypedInput):
        return typed_tensor(name, given.dims, given.dtype or dtype)
    return Tensor(name, given, dtype)


def _index_problem(tensor: Tensor, dims: Mapping[str, Dim]) -> str | None:
    if tensor.index_into and tensor.index_into not in dims:
        return f"index_into must be one of {', '.join(dims)}, not {tensor.index_into}"
    if not tensor.pages:
        return None
    if tensor.pages[0] not in dims or not dims[tensor.pages[0]].ragged:
        return f"pages.of must be a ragged dimension, not {tensor.pages[0]}"
    if len(tensor.dims) != 2 or tensor.dims[0] != SEGMENT or not dims[tensor.dims[1]].typical:
        return 'a table of pages has the dimensions b and one whose size comes from the call, as in {"typical": 64}'
    if dims[str(tensor.index_into)].ragged or tensor.index_into == tensor.dims[1]:
        return "a table of pages indexes a pool that all segments share, and that has a dimension of its own"
    return None


def _results(operator: Expression) -> dict[str, Result]:
    results: dict[str, Result] = {}
    for at, given in enumerate(operator.outputs or ()):
        output = given if isinstance(given, Output) else Output(name=given)
        if output.name in results:
            raise InputError(f"outputs[{at}]: {output.name} is listed twice")
        results[output.name] = Result(output.dtype, output.dims)
    return results
