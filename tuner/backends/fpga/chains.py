"""The operators that an FPGA takes, as chains of linear layers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn, cast

from ragtune.errors import InputError
from ragtune.operators import Expression, Operator
from ragtune.runtime.executors.fpga.arithmetic import Activation
from tuner.ops import program_of
from tuner.ops.builtin import ACTIVATIONS
from tuner.ops.extensions import extensions_of
from tuner.ops.ir import SEGMENT, Apply, Dim, Expr, Index, Number, Program, Read, Reduce, Tensor, show
from tuner.ops.parser import parse_program

MOST_LAYERS = 7
MOST_INPUTS = 1 << 16
"""A longer sum could overflow 32 bits."""


@dataclass(frozen=True)
class Link:
    """One linear layer of a chain."""

    weight: str
    bias: str | None
    inputs: int
    outputs: int
    activation: Activation


@dataclass(frozen=True)
class Chain:
    input: str
    links: tuple[Link, ...]
    grouped: bool
    streams: bool
    """It is for the dataflow architecture."""


def chain_operator(widths: Sequence[int], biases: Sequence[bool], activations: Sequence[str]) -> Expression:
    """Layer n maps `widths[n]` channels to `widths[n + 1]`. The arguments are x, offsets, weight0, bias0, weight1…"""
    if not 1 <= len(widths) - 1 == len(biases) == len(activations) <= MOST_LAYERS:
        raise InputError(
            f"a chain has 1 to {MOST_LAYERS} layers, each with a bias flag and an activation, and one more width"
        )
    inputs, compute, source = {"x": ["i", "c0"]}, [], "x"
    for at, (bias, activation) in enumerate(zip(biases, activations, strict=True)):
        if activation not in ACTIVATIONS:
            raise InputError(f"there is no activation {activation!r}: the choices are {', '.join(ACTIVATIONS)}")
        k, n = f"c{at}", f"c{at + 1}"
        inputs[f"weight{at}"] = [n, k]
        layer = f"y{at}[i,{n}] = sum({k}, {source}[i,{k}] * weight{at}[{n},{k}])"
        if bias:
            inputs[f"bias{at}"] = [n]
            layer += f" + bias{at}[{n}]"
        compute.append(layer)
        source = "out" if at == len(biases) - 1 else f"h{at}"
        compute.append(f"{source}[i,{n}] = " + ACTIVATIONS[activation].format(y=f"y{at}[i,{n}]"))
    dims = {"i": "offsets", **{f"c{at}": width for at, width in enumerate(widths)}}
    return Expression.model_validate(
        {"kind": "expression", "precision": "int8", "dims": dims, "inputs": inputs, "compute": compute}
    )


@functools.lru_cache(maxsize=256)
def chain_of(operator: Operator) -> Chain:
    """Raises InputError for whatever an FPGA does not run."""
    if operator.kind not in ("linear", "grouped_matmul", "expression"):
        _refuse(operator.kind)
    if used := extensions_of(operator):
        raise InputError(f"an FPGA does not take {'; '.join(used)}. Tune this operator for a CPU or for OpenCL")
    if operator.precision != "int8" or operator.dtype != "float32":
        raise InputError(
            'an FPGA takes float32 and multiplies in int8: give the operator "precision": "int8", and no other dtype'
        )
    program, streams = program_of(operator), operator.kind == "expression"
    source, links = _ChainMatcher(program, grouped=operator.kind == "grouped_matmul").chain()
    names = [source, *(name for link in links for name in (link.weight, link.bias) if name)]
    if unused := {tensor.name for tensor in program.inputs}.difference(names):
        _refuse(f"an expression that leaves {min(unused)} unused")
    if len(program.offsets) > 1 or any(dim.typical for dim in program.dims.values()):
        _refuse("an expression with other ragged dimensions, or sizes that come with the call")
    if len(links) > MOST_LAYERS or max(link.inputs for link in links) > MOST_INPUTS:
        raise InputError(
            f"an FPGA takes at most {MOST_LAYERS} layers in a chain, of at most {MOST_INPUTS:,} inputs each"
        )
    return Chain(source, tuple(links), operator.kind == "grouped_matmul", streams)


def _refuse(what: str) -> NoReturn:
    raise InputError(
        f"an FPGA runs linear, grouped_matmul, and expressions that are chains of linear layers, not {what}"
    )


@functools.cache
def _pattern(activation: str) -> Expr:
    statement = "out[i] = " + ACTIVATIONS[activation].format(y="y[i]")
    return parse_program([Dim("i", offsets="offsets")], [Tensor("y", ("i",))], [statement]).statements[0].value


class _ChainMatcher:
    """Walks from the result back to the input. Statements may be split anywhere, and operands swapped."""

    def __init__(self, program: Program, grouped: bool) -> None:
        self._program, self._lead = program, (SEGMENT,) if grouped else ()
        self._inputs = {_whole(tensor): tensor for tensor in program.inputs if not tensor.is_integer}
        self._defined: dict[Expr, Expr] = {_whole(each.target): each.value for each in program.statements}

    def chain(self) -> tuple[str, list[Link]]:
        program, links = self._program, list[Link]()
        if program.layout(program.result) != "packed" or len(program.result.dims) != 2:
            _refuse("an expression whose result is other than [rows, channels]")
        (rows, channel), value = program.result.dims, self._resolved(_whole(program.result))
        while not (links and (source := self._input(value, rows, channel))):
            activation, value = self._activation(value)
            bias, total = self._split(value, "+", channel) or (None, value)
            if not isinstance(total, Reduce) or total.op != "sum" or total.condition or total.index in (rows, channel):
                _refuse(f"an expression with {show(total)[:200]}")
            product = self._split(self._resolved(total.term), "*", *self._lead, channel, total.index)
            inputs, outputs = program.dims[total.index].size, program.dims[channel].size
            if not (product and inputs and outputs):
                _refuse(f"{show(total)[:200]}, whose weight is no input of fixed shape [{channel},{total.index}]")
            links.insert(0, Link(product[0], bias, inputs, outputs, activation))
            channel, value = total.index, product[1]
        return source, links

    def _resolved(self, expr: Expr) -> Expr:
        while expr in self._defined:
            expr = self._defined[expr]
        return expr

    def _input(self, expr: Expr, *dims: str) -> str | None:
        tensor = self._inputs.get(expr) if isinstance(expr, Read) else None
        return tensor.name if tensor and tensor.dims == dims else None

    def _split(self, expr: Expr, op: str, *dims: str) -> tuple[str, Expr] | None:
        """The operand that is an input with these dimensions, and the other."""
        if isinstance(expr, Apply) and expr.op == op:
            for one, other in (expr.args, expr.args[::-1]):
                if name := self._input(self._resolved(one), *dims):
                    return name, self._resolved(other)
        return None

    def _activation(self, expr: Expr) -> tuple[Activation, Expr]:
        for name in [name for name in ACTIVATIONS if name != "none"]:
            found = self._arguments(_pattern(name), expr)
            if found and len(found) == 1:
                return cast(Activation, name), found.pop()
        return "none", expr

    def _arguments(self, pattern: Expr, expr: Expr) -> set[Expr] | None:
        """What stands in the places of the pattern's argument. None if the rest differs."""
        expr = self._resolved(expr)
        if isinstance(pattern, Read):
            return {expr}
        if isinstance(pattern, Number):
            return set() if isinstance(expr, Number) and math.isclose(pattern.value, expr.value, rel_tol=1e-4) else None
        if isinstance(pattern, Apply) and isinstance(expr, Apply) and pattern.op == expr.op:
            for args in (expr.args, expr.args[::-1]) if expr.op in ("+", "*", "maximum") else (expr.args,):
                parts = [self._arguments(*pair) for pair in zip(pattern.args, args, strict=True)]
                found = {each for part in parts for each in part or ()}
                if None not in parts and len(found) <= 1:
                    return found
        return None


def _whole(tensor: Tensor) -> Read:
    return Read(tensor.name, tuple(map(Index, tensor.dims)))
