"""What PyTorch must know of a kernel or a model without running it: its arguments, and its results' shapes."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

from ragtune.errors import InputError
from ragtune.runtime.arguments import Shape, size_axis
from ragtune.runtime.kernel import Kernel
from ragtune.runtime.manifest import Argument, Signature
from ragtune.runtime.model import Model

Extent = int | tuple[str | int, ...]
"""A number, or a rule. A slot is an argument's place among the interface's `names`.

    ("axis", slot, axis)    that tensor's size along an axis
    ("elements", slot)      its number of elements
    ("segments", slot)      the segments of those offsets
    ("size", number)        one of the sizes that the call takes by name
    ("data",)               only the offsets' values tell
"""
_FROM_DATA = ("data",)


@dataclass(frozen=True)
class Result:
    name: str
    dtype: str
    shape: tuple[Extent, ...]
    offsets: str | None
    """Those that divide its rows, if it is packed."""


@dataclass(frozen=True)
class Interface:
    inputs: tuple[str, ...]
    offsets: tuple[str, ...]
    sizes: tuple[str, ...]
    optional: tuple[str, ...]
    scalars: tuple[str, ...]
    packed: tuple[tuple[str, str], ...]
    """Each packed input, with the offsets that divide its rows."""
    results: tuple[Result, ...]
    returns_tuple: bool = False
    selects_output: bool = False
    """Whether a call takes `output`, as a model's does."""

    @property
    def names(self) -> tuple[str, ...]:
        """Of the arguments that are tensors."""
        return self.inputs + self.offsets

    def result_types(self, exported: bool) -> str:
        """As JSON, which a saved graph can hold."""
        types = [[result.dtype, result.shape] for result in self.results]
        return json.dumps({"types": types, "exported": exported}, separators=(",", ":"))


@functools.singledispatch
def interface_of(target: object) -> Interface:
    raise InputError(f"as_module takes what ragtune.load gives, a kernel or a model, not {type(target).__name__}")


@interface_of.register
def _kernel_interface(kernel: Kernel) -> Interface:
    signature, bound = kernel.manifest.signature, kernel.bound_shapes
    inputs = [each for each in signature.inputs if each.name not in bound]
    shapes = _KernelShapes(signature, bound, [*(each.name for each in inputs), *signature.offsets])
    return Interface(
        inputs=tuple(each.name for each in inputs),
        offsets=signature.offsets,
        sizes=signature.named_sizes,
        optional=signature.offsets if signature.one_matrix else (),
        scalars=tuple(each.name for each in inputs if each.layout == "shared" and not each.dims),
        packed=tuple((each.name, rows) for each in inputs if (rows := _offsets_of(each))),
        results=tuple(Result(each.name, each.dtype, shapes.of(each), _offsets_of(each)) for each in signature.outputs),
        returns_tuple=signature.has_tuple_of_results,
    )


@interface_of.register
def _model_interface(model: Model) -> Interface:
    steps = model.steps
    packed = [each for each in steps.inputs if steps.values[each.name].rows == "T"]
    required = [each.name for each in packed if not each.optional]
    tokens: Extent = ("axis", model.inputs.index(required[0]), 0) if required else _FROM_DATA
    results = []
    for name, behind in steps.outputs.items():
        value = steps.values[behind]
        rows, offsets = (tokens, "offsets") if value.rows == "T" else (("segments", len(model.inputs)), None)
        results.append(Result(name, value.dtype, (rows, *value.sizes), offsets))
    return Interface(
        inputs=model.inputs,
        offsets=("offsets",),
        sizes=(),
        optional=tuple(each.name for each in steps.inputs if each.optional),
        scalars=(),
        packed=tuple((each.name, "offsets") for each in packed),
        results=tuple(results),
        selects_output=True,
    )


def _offsets_of(argument: Argument) -> str | None:
    return str(argument.dims[0]) if argument.layout == "packed" else None


@dataclass(frozen=True)
class _KernelShapes:
    """`ArgumentLayout.shape`, from the inputs' shapes in place of the offsets' values wherever those tell."""

    signature: Signature
    bound: Mapping[str, Shape]
    names: list[str]

    def of(self, result: Argument) -> tuple[Extent, ...]:
        if result.layout == "triangle" or (result.layout == "flat" and not self.signature.one_matrix):
            return (self._elements(result),)
        shape = tuple(map(self._extent, result.dims))
        if result.layout != "per_segment":
            return shape
        return (self.signature.segments or ("segments", self.names.index(self.signature.offsets[0])), *shape)

    def _extent(self, dim: int | str) -> Extent:
        signature = self.signature
        if isinstance(dim, int):
            return dim
        if dim in signature.named_sizes:
            return "size", signature.named_sizes.index(dim)
        if dim in signature.sizes:
            return self._axis(*size_axis(dim, signature))
        packed = [each.name for each in signature.inputs if _offsets_of(each) == dim]
        return self._axis(packed[0], 0) if packed else _FROM_DATA

    def _axis(self, name: str, axis: int) -> Extent:
        return self.bound[name][axis] if name in self.bound else ("axis", self.names.index(name), axis)

    def _elements(self, result: Argument) -> Extent:
        for each in self.signature.inputs:
            if (each.layout, each.dims) == (result.layout, result.dims):
                name = each.name
                return math.prod(self.bound[name]) if name in self.bound else ("elements", self.names.index(name))
        return _FROM_DATA
