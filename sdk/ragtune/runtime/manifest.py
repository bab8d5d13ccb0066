"""manifest.json: what a bundle holds, and how its libraries are called."""

from __future__ import annotations

import functools
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from ragtune.errors import BundleError
from ragtune.operators import Expression, Operator
from ragtune.runtime.executors import find_executor
from ragtune.runtime.target import Target

FORMAT_VERSION = 3
"""The newest that is read. A bundle is written in the oldest that can hold it, so that older releases read it too.

1  one operator, with libraries for CPUs
2  other back ends' libraries, and whole models
3  several results, tensors of integers or bools that are not indices, skipped indices, pages and scatters;
   a model's narrow weights and tensors, its chunking, and settings for text beyond `embed` and `score`
"""
CALLING_CONVENTION = 1
_FLOATS = ("float32", "bfloat16", "float16")


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class _Extended(Frozen):
    later_fields: ClassVar[tuple[str, ...]]
    """Those of format 3. They are written only where they are set, since an older release refuses what is unknown."""

    @property
    def is_extended(self) -> bool:
        return any(getattr(self, name) is not type(self).model_fields[name].default for name in self.later_fields)

    @model_serializer(mode="wrap")
    def _without_unset(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unset = [name for name in self.later_fields if getattr(self, name) is type(self).model_fields[name].default]
        return {name: value for name, value in handler(self).items() if name not in unset}


class Argument(_Extended):
    name: str
    dtype: Literal["float32", "bfloat16", "float16", "int8", "uint8", "int32", "int64", "bool"]
    layout: Literal["packed", "flat", "triangle", "per_segment", "shared"]
    dims: tuple[Annotated[int, Field(ge=1)] | str, ...]
    """One segment's shape: sizes, and names from the signature's `offsets` and `sizes`. A scalar has none."""
    index_into: Annotated[int, Field(ge=1)] | str | None = None
    """For indices, the extent that they must stay below. A library gets them as int64."""
    constant: bool = False
    """A weight, which is best given to `bind`."""
    skip: int | None = None
    """An index that is allowed besides."""
    pages: tuple[str, Annotated[int, Field(ge=1)]] | None = None
    """For a table of pages: the offsets whose lengths say how many entries of a row are used, and a page's size."""
    bits: Literal[4] | None = None
    """For int8 that must fit in fewer."""
    updated: bool = False
    """A result that is written only in some places. The others keep what `out` holds, or else are 0."""
    later_fields: ClassVar[tuple[str, ...]] = ("skip", "pages", "bits", "updated")


class Signature(_Extended):
    inputs: tuple[Argument, ...]
    offsets: tuple[str, ...] = Field(min_length=1)
    outputs: tuple[Argument, ...] = Field(min_length=1)
    sizes: tuple[str, ...] = ()
    """Extents that the inputs' shapes give, or else the call, by name."""
    segments: int | None = None
    one_matrix: bool = False
    """The offsets may be left out: the first input is one packed triangle, whose size says them."""
    returns_tuple: bool = False
    """Even of one result."""
    later_fields: ClassVar[tuple[str, ...]] = ("returns_tuple",)

    @functools.cached_property
    def named_sizes(self) -> tuple[str, ...]:
        shaped = {dim for argument in self.inputs if argument.layout != "flat" for dim in argument.dims}
        return tuple(name for name in self.sizes if name not in shaped)

    @property
    def has_tuple_of_results(self) -> bool:
        return self.returns_tuple or len(self.outputs) > 1

    @property
    def constants(self) -> list[str]:
        """The inputs that are best given to `bind`."""
        return [argument.name for argument in self.inputs if argument.constant]

    @property
    def format_needed(self) -> int:
        known = all(argument.dtype in _FLOATS or argument.index_into for argument in self.inputs)
        known = known and not any(each.is_extended for each in (self, *self.inputs, *self.outputs))
        first, *others = self.outputs
        return 1 if known and not others and first.dtype in _FLOATS and first.layout != "shared" else 3

    @model_validator(mode="after")
    def _names_are_declared(self) -> Self:
        for argument in (*self.inputs, *self.outputs):
            if argument.layout == "packed" and not set(argument.dims[:1]) & set(self.offsets):
                raise ValueError(f"{argument.name} is packed, but no offsets give its rows")
            if argument.index_into and argument.dtype != "int64":
                raise ValueError(f"{argument.name} holds indices, so it must be int64")
            if argument.pages and (argument.pages[0] not in self.offsets or len(argument.dims) != 1):
                raise ValueError(f"{argument.name} holds pages, but has no row for each segment of some offsets")
            for dim in (*argument.dims, argument.index_into):
                if isinstance(dim, str) and dim not in self.offsets + self.sizes:
                    raise ValueError(f"{argument.name} has the unknown dimension {dim}")
        return self


class Library(Frozen):
    digest: str = Field(pattern=r"^[0-9a-f]{64}$")
    """SHA-256 of the shared library, or of a GPU's source and launch plan."""
    target: Target
    flags: tuple[str, ...] = ()
    """What /proc/cpuinfo must list for the library to run."""
    threads: int = Field(ge=1)
    schedule: dict[str, bool | int | str]
    generator_version: int
    calling_convention: int = CALLING_CONVENTION
    packs: tuple[str, ...] = ()
    """The inputs that the library rearranges before it computes."""
    reads: tuple[str, ...] = ()
    """The inputs that it still reads after that."""
    provenance: dict[str, Any] = Field(default_factory=dict)

    @property
    def path(self) -> str:
        executor = find_executor(self.target.backend)
        return f"lib/{self.digest}.{executor.suffix if executor else 'json'}"

    @property
    def format_needed(self) -> int:
        executor = find_executor(self.target.backend)
        return int(executor.format_version) if executor else 2

    def check_calling_convention(self) -> None:
        if self.calling_convention != CALLING_CONVENTION:
            raise BundleError(f"this bundle has calling convention {self.calling_convention}: upgrade ragtune")


class Manifest(Frozen):
    format_version: int = 1
    operator: Operator
    signature: Signature
    libraries: tuple[Library, ...] = Field(min_length=1)
    workload: dict[str, Any] | None = None

    @property
    def backends(self) -> list[str]:
        return sorted({library.target.backend for library in self.libraries})

    @property
    def format_needed(self) -> int:
        return max(self.signature.format_needed, *(library.format_needed for library in self.libraries))

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json") | {"operator": self.operator.canonical()}

    @model_validator(mode="after")
    def _inputs_agree(self) -> Self:
        """A library finds its arguments by their places, so it would crash on a list with one missing."""
        names = [argument.name for argument in self.signature.inputs]
        wanted = self.operator.inputs if isinstance(self.operator, Expression) else set(names)
        if sorted(names) != sorted(wanted):
            raise ValueError("the signature's inputs are not the operator's")
        if unknown := {name for library in self.libraries for name in library.packs + library.reads} - set(names):
            raise ValueError(f"a library uses {min(unknown)!r}, which is not an input")
        return self
