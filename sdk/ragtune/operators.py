"""The operators that a workload can name, and their fields."""

from __future__ import annotations

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, field_validator, model_validator

from ragtune.limits import (
    MAX_FIELD_SIZE,
    MAX_IMPORT_SECONDS,
    MAX_INTEGER,
    MAX_NAMES,
    MAX_RANK,
    MAX_STATEMENT_CHARACTERS,
    MAX_STATEMENTS,
)
from ragtune.validation import AtMost, Counted

Size = Annotated[int, Field(strict=True, ge=1, le=MAX_FIELD_SIZE)]
Flag = Annotated[bool, Field(strict=True)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,63}$")]
_Dims = Annotated[tuple[Name, ...], AtMost(MAX_RANK)]
_Statement = Annotated[str, Field(max_length=MAX_STATEMENT_CHARACTERS)]
_Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _Fields(Counted):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class _Operator(_Fields):
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    precision: Literal["float32", "float16", "bfloat16", "int8"] | None = None
    import_seconds: ClassVar[float] = 0
    """How long the service may take to compile it when a job is submitted."""

    @model_validator(mode="after")
    def _precision_exists(self) -> Self:
        if self.precision == "float16" != self.dtype:
            raise ValueError(f"precision must be the dtype ({self.dtype}), bfloat16 or int8, not float16")
        return self

    @property
    def offsets_arguments(self) -> tuple[str, ...]:
        """The ragged dimensions that the workload's shapes give lengths for."""
        return ("offsets",)

    @property
    def segments(self) -> int | None:
        """The batch size, if the operator allows only one."""
        return None

    def canonical(self) -> dict[str, Any]:
        """The JSON form without defaults, so that a new field changes no old hash."""
        fields = self.model_dump(mode="json", exclude_defaults=True)
        for name, derived in self._derived_defaults().items():
            if fields.get(name) == derived:
                del fields[name]
        return fields

    def _derived_defaults(self) -> dict[str, Any]:
        return {"precision": self.dtype}


class Linear(_Operator):
    kind: Literal["linear"]
    in_features: Size
    out_features: Size
    bias: Flag = False
    activation: Literal["none", "relu", "gelu", "gelu_tanh", "silu"] = "none"


class Attention(_Operator):
    kind: Literal["attention"]
    heads: Size
    head_dim: Size
    causal: Flag = False
    kv_heads: Size | None = None
    scale: Annotated[float, Field(strict=True, ge=-1e30, le=1e30)] | None = None
    window: Size | None = None
    cross: Flag = False

    @model_validator(mode="after")
    def _heads_share_evenly(self) -> Self:
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide heads: {self.kv_heads} does not divide {self.heads}")
        return self

    @property
    def offsets_arguments(self) -> tuple[str, ...]:
        return ("offsets", "kv_offsets") if self.cross else ("offsets",)

    def _derived_defaults(self) -> dict[str, Any]:
        return {**super()._derived_defaults(), "kv_heads": self.heads, "scale": self.head_dim**-0.5}


class GroupedMatmul(_Operator):
    kind: Literal["grouped_matmul"]
    groups: Size
    in_features: Size
    out_features: Size

    @property
    def segments(self) -> int:
        return self.groups


class SegmentReduce(_Operator):
    kind: Literal["segment_reduce"]
    features: Size
    reduce: Literal["sum", "mean", "max"] = "sum"


class SegmentSoftmax(_Operator):
    kind: Literal["segment_softmax"]
    features: Size


class LayerNorm(_Operator):
    kind: Literal["layer_norm"]
    features: Size
    eps: Annotated[float, Field(strict=True, ge=0, le=1e30)] = 1e-5


class Vgemm(_Operator):
    kind: Literal["vgemm"]

    @property
    def offsets_arguments(self) -> tuple[str, ...]:
        return ("m_offsets", "n_offsets", "k_offsets")


class Triangular(_Operator):
    kind: Literal["trmm", "tradd", "trmul"]

    @property
    def segments(self) -> int:
        return 1


class CallSize(_Fields):
    """A size that is known only at the call."""

    typical: Annotated[int, Field(strict=True, ge=1, le=MAX_INTEGER)]


class Indices(_Fields):
    """An input of integers, each a position along a dimension."""

    dims: _Dims
    index_into: Name


def _form(value: object) -> str:
    return "object" if isinstance(value, dict | BaseModel) else "name" if isinstance(value, str) else "value"


_Dimension = Annotated[
    Annotated[int, Field(strict=True, ge=1, le=MAX_INTEGER), Tag("value")]
    | Annotated[Name, Tag("name")]
    | Annotated[CallSize, Tag("object")],
    Discriminator(_form),
]
_Input = Annotated[
    Annotated[_Dims, Tag("value")] | Annotated[Indices, Tag("object")],
    Discriminator(_form, custom_error_type="input", custom_error_message="must be a list of dimensions"),
]


class Expression(_Operator):
    """Only its form is checked here. The service parses the statements."""

    kind: Literal["expression"]
    dims: Annotated[dict[Name, _Dimension], AtMost(MAX_NAMES)]
    inputs: Annotated[dict[Name, _Input], AtMost(MAX_NAMES)]
    compute: Annotated[tuple[_Statement, ...], Field(min_length=1), AtMost(MAX_STATEMENTS)]

    @field_validator("dims", "inputs")
    @classmethod
    def _sorted(cls, named: dict[str, Any]) -> dict[str, Any]:
        """Key order changes no hash, so it must change no library either."""
        return dict(sorted(named.items()))

    @model_validator(mode="after")
    def _names_are_free(self) -> Self:
        if not self.offsets_arguments:
            raise ValueError('dims needs a ragged dimension, which names its offsets, as in "i": "offsets"')
        if taken := {"b", "inf", "and", "or", "not"} & self.dims.keys():
            raise ValueError(f"a dimension cannot be called {min(taken)}: that word has a meaning of its own")
        sizes = [name for name, dim in self.dims.items() if isinstance(dim, CallSize)]
        for name in self.offsets_arguments:
            if name in self.inputs or name in sizes:
                raise ValueError(f"{name} names both offsets and an input or a size")
        if taken := {"out", "stream", "inf", "and", "or", "not"} & {*self.inputs, *self.offsets_arguments}:
            raise ValueError(f"an argument cannot be called {min(taken)}: that word has a meaning of its own")
        return self

    @property
    def offsets_arguments(self) -> tuple[str, ...]:
        return tuple(sorted({dim for dim in self.dims.values() if isinstance(dim, str)}))

    def __hash__(self) -> int:
        return hash(json.dumps(self.canonical()))


class WholeModel(_Operator):
    """A model that has been uploaded to the service."""

    kind: Literal["model"]
    digest: _Digest
    dtype: Literal["float32"] = "float32"
    calibration: _Digest | None = None
    """The digest of samples that have been sent for it."""
    accelerator: Literal["fpga"] | None = None
    """What runs its linear layers."""
    import_seconds: ClassVar[float] = MAX_IMPORT_SECONDS

    @model_validator(mode="after")
    def _int8_is_asked_for(self) -> Self:
        if self.calibration and self.precision != "int8":
            raise ValueError(f"calibration picks scales for int8, and the precision is {self.precision or self.dtype}")
        if self.accelerator and self.precision != "int8":
            raise ValueError(f"an FPGA computes in int8, and the precision is {self.precision or self.dtype}")
        return self


Operator = Annotated[
    Linear
    | Attention
    | GroupedMatmul
    | SegmentReduce
    | SegmentSoftmax
    | LayerNorm
    | Vgemm
    | Triangular
    | Expression
    | WholeModel,
    Field(discriminator="kind"),
]
