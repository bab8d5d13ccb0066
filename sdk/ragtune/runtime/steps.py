"""graph.json: a compiled model, as the kernels to call and the memory that they use."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ragtune.runtime.archive import Fault
from ragtune.runtime.manifest import Argument, Frozen, Signature

_Count = Annotated[int, Field(ge=0, le=2**31)]
_BYTES = {"bfloat16": 2, "float32": 4, "int64": 8}
MOST_ARGUMENTS = 17
_LAYOUTS = {"T": "packed", "B": "per_segment", None: "shared"}
_LAYOUTS_BY_SEQUENCE = {"B": "packed", None: "shared"}


class ModelTensor(Frozen):
    rows: Literal["T", "B"] | None = None
    """A row for each token, or for each sequence. A parameter has none."""
    sizes: tuple[Annotated[int, Field(ge=1, le=2**31)], ...] = ()
    dtype: Literal["float32", "bfloat16", "int64"] = "float32"
    """As kernels take it."""
    stored: Literal["bfloat16", "float16", "int8"] | None = None
    """A parameter's type in the bundle, if that is narrower."""
    scales: str | None = None
    """For a matrix stored as int8, the parameter with a scale for each row."""
    slot: _Count | None = None
    """The buffer of a value that a kernel computes."""

    def shape(self, offsets: Sequence[int]) -> tuple[int, ...]:
        """In the batch with these offsets."""
        return (offsets[-1] if self.rows == "T" else len(offsets) - 1, *self.sizes)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.sizes) * _BYTES[self.dtype]


class ModelInput(Frozen):
    name: str
    optional: bool = False
    """Left out, it is zeros."""
    below: _Count | None = None
    """For ids, the rows of the smallest table that they index."""


class Positions(Frozen):
    """Each token's place in its sequence, from `start`. A token of `ids` that is `pad_id` gets that, uncounted."""

    name: str
    start: _Count = 0
    ids: str | None = None
    pad_id: _Count = 0


class KernelCall(Frozen):
    kernel: _Count
    inputs: dict[str, str]
    """The value for each of the kernel's arguments."""
    output: str
    label: str
    """The operators that were fused, as in "linear+add+gelu"."""
    origin: str = ""
    accelerator: Literal["fpga"] | None = None
    scales: str | None = None
    """For an accelerator, the parameter that holds the calibrated scales of the input's channels."""

    @property
    def reads(self) -> set[str]:
        return {*self.inputs.values(), *filter(None, [self.scales])}


class LayerError(Frozen):
    layer: str
    error: float
    """What int8 changes in the layer's product on the calibration samples, as a share of that product's norm."""


class Steps(Frozen):
    inputs: tuple[ModelInput, ...]
    positions: tuple[Positions, ...] = ()
    values: dict[str, ModelTensor]
    calls: tuple[KernelCall, ...]
    outputs: dict[str, str] = Field(min_length=1)
    """The value behind each output's name. The first is the default."""
    max_length: _Count | None = None
    calibration: tuple[LayerError, ...] = ()

    @property
    def offloaded(self) -> set[int]:
        """The kernels that are an accelerator's."""
        return {call.kernel for call in self.calls if call.accelerator}

    @property
    def buffer_count(self) -> int:
        return 1 + max((value.slot for value in self.values.values() if value.slot is not None), default=-1)

    def format_needed(self, signatures: Sequence[Signature]) -> int:
        """`signatures` are the kernels'."""
        is_narrow = any(value.stored or value.dtype == "bfloat16" for value in self.values.values())
        return 3 if is_narrow or any(self.is_by_sequence(each, signatures[each.kernel]) for each in self.calls) else 2

    def is_by_sequence(self, call: KernelCall, signature: Signature) -> bool:
        """Whether the call gives its kernel a row for each sequence, as the tokens of one segment."""
        return signature.outputs[0].layout == "packed" and self.values[call.output].rows == "B"

    def check_fit(self, call: KernelCall, signature: Signature) -> None:
        """A kernel trusts that each tensor is as large as it takes it to be."""
        pairs = [(argument, self.values[call.inputs[argument.name]]) for argument in signature.inputs]
        pairs.append((signature.outputs[0], self.values[call.output]))
        layouts = _LAYOUTS_BY_SEQUENCE if self.is_by_sequence(call, signature) else _LAYOUTS
        if len(pairs) > MOST_ARGUMENTS or not all(_fits(argument, value, layouts) for argument, value in pairs):
            raise Fault(f"is damaged: the graph's {call.output} does not fit its kernel")

    @property
    def parameters(self) -> dict[str, ModelTensor]:
        return {name: value for name, value in self.values.items() if value.rows is None}

    def width_of(self, output: str) -> int:
        """The size of its last dimension."""
        return self.values[self.outputs[output]].sizes[-1]

    def calls_for(self, wanted: Iterable[str]) -> tuple[int, ...]:
        """The numbers of the calls that these values need."""
        needed, numbers = set(wanted), []
        for number, call in reversed(list(enumerate(self.calls))):
            if call.output in needed:
                needed |= call.reads
                numbers.append(number)
        return tuple(reversed(numbers))

    @model_validator(mode="after")
    def _values_come_before_their_use(self) -> Self:
        known = {name for name, value in self.values.items() if value.rows is None}
        known |= {each.name for each in self.inputs} | {each.name for each in self.positions}
        for call in self.calls:
            if call.output not in self.values or self.values[call.output].slot is None:
                raise ValueError(f"{call.output} has no buffer")
            if missing := call.reads - known:
                raise ValueError(f"{min(missing)} is read before it is computed")
            known.add(call.output)
        if any((value.slot or 0) >= len(self.values) for value in self.values.values()):
            raise ValueError("there are more buffers than values")
        used = {*self.outputs.values(), *(each.ids for each in self.positions if each.ids)}
        used |= {value.scales for value in self.values.values() if value.scales}
        if missing := (used - known) | (known - self.values.keys()):
            raise ValueError(f"{min(missing)} is not a value")
        return self


def _fits(argument: Argument, value: ModelTensor, layouts: Mapping[str | None, str]) -> bool:
    sizes = [dim for dim in argument.dims if isinstance(dim, int)]
    stated = argument.layout, argument.dtype, math.prod(sizes)
    return stated == (layouts.get(value.rows), value.dtype, math.prod(value.sizes))
