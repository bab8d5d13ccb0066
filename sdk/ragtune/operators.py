"""The operators that a workload can name, and their fields."""

from __future__ import annotations

import json
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, field_validator, model_validator

from ragtune.limits import (
    MAX_FIELD_SIZE,
    MAX_IMPORT_SECONDS,
    MAX_INTEGER,
    MAX_NAMES,
    MAX_RANK,
    MAX_RANKS,
    MAX_STATEMENT_CHARACTERS,
    MAX_STATEMENTS,
)
from ragtune.validation import AtMost, Counted

Size = Annotated[int, Field(strict=True, ge=1, le=MAX_FIELD_SIZE)]
_Reach = Annotated[int, Field(strict=True, ge=0, le=MAX_FIELD_SIZE)]
_Count = Annotated[int, Field(strict=True, ge=1, le=MAX_INTEGER)]
FloatType = Literal["float32", "bfloat16", "float16"]
IntegerType = Literal["int8", "uint8", "int32", "int64"]
Flag = Annotated[bool, Field(strict=True)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,63}$")]
_Dims = Annotated[tuple[Name, ...], AtMost(MAX_RANK)]
_Statement = Annotated[str, Field(max_length=MAX_STATEMENT_CHARACTERS)]
_Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _Fields(Counted):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class _Operator(_Fields):
    dtype: FloatType = "float32"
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

    @property
    def drawn_inputs(self) -> tuple[str, ...]:
        """The inputs that hold or choose indices, for which a workload's shapes may give a law."""
        return ()

    def canonical(self) -> dict[str, Any]:
        """The JSON form without defaults, so that a new field changes no old hash."""
        fields = self.model_dump(mode="json", exclude_defaults=True)
        for name, derived in self._derived_defaults().items():
            if fields.get(name) == derived:
                del fields[name]
        return fields

    def _derived_defaults(self) -> dict[str, Any]:
        return {"precision": self.dtype}


class WithWeights(_Operator):
    """An operator whose weights may be stored as integers, with a scale for each group along a row."""

    weights: Literal["int8", "int4"] | None = None
    group_size: Size = 128
    row_fields: ClassVar[tuple[str, ...]] = ("in_features",)
    """Those that give the length of a weight's rows."""

    @model_validator(mode="after")
    def _groups_are_whole(self) -> Self:
        if not self.weights:
            if self.group_size != WithWeights.model_fields["group_size"].default:
                raise ValueError("group_size is for stored integers: set weights to int8 or int4")
            return self
        for name in self.row_fields:
            if (size := getattr(self, name)) % self.group_size:
                raise ValueError(f"group_size must divide {name}: {self.group_size} does not divide {size}")
        return self


class Linear(WithWeights):
    kind: Literal["linear"]
    in_features: Size
    out_features: Size
    bias: Flag = False
    activation: Literal["none", "relu", "gelu", "gelu_tanh", "silu"] = "none"


_Window = Annotated[
    Annotated[Size, Tag("value")] | Annotated[tuple[_Reach | None, _Reach | None], Tag("list")],
    Discriminator(lambda value: "list" if isinstance(value, list | tuple) else "value"),
]


class AttentionFields(_Operator):
    heads: Size
    head_dim: Size
    causal: Flag = False
    kv_heads: Size | None = None
    scale: Annotated[float, Field(strict=True, ge=-1e30, le=1e30)] | None = None
    window: _Window | None = None
    softcap: Annotated[float, Field(strict=True, ge=1e-30, le=1e30)] | None = None
    lse: Flag = False

    @model_validator(mode="after")
    def _heads_share_evenly(self) -> Self:
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide heads: {self.kv_heads} does not divide {self.heads}")
        return self

    @property
    def reach(self) -> tuple[int | None, int | None]:
        """How many keys a query sees before its own, and after it. None is all of them."""
        before, after = (self.window - 1,) * 2 if isinstance(self.window, int) else self.window or (None, None)
        return before, 0 if self.causal else after

    def canonical(self) -> dict[str, Any]:
        fields, (before, after) = super().canonical(), self.reach
        if before is not None and before < MAX_FIELD_SIZE and (self.causal or before == after):
            fields["window"] = before + 1
        elif before is None and (self.causal or after is None):
            fields.pop("window", None)
        return fields

    def _derived_defaults(self) -> dict[str, Any]:
        return {**super()._derived_defaults(), "kv_heads": self.heads, "scale": self.head_dim**-0.5}


class Attention(AttentionFields):
    kind: Literal["attention"]
    cross: Flag = False

    @property
    def offsets_arguments(self) -> tuple[str, ...]:
        return ("offsets", "kv_offsets") if self.cross else ("offsets",)


class PagedAttention(AttentionFields):
    kind: Literal["paged_attention"]
    page_size: Size
    causal: Flag = True
    cache_dtype: FloatType | None = None

    @property
    def offsets_arguments(self) -> tuple[str, ...]:
        return ("offsets", "kv_offsets")

    @property
    def drawn_inputs(self) -> tuple[str, ...]:
        return ("block_table",)

    def _derived_defaults(self) -> dict[str, Any]:
        return {**super()._derived_defaults(), "cache_dtype": self.dtype}


class Moe(WithWeights):
    kind: Literal["moe"]
    experts: Size
    top_k: Annotated[int, Field(strict=True, ge=1, le=MAX_RANKS)]
    features: Size
    hidden: Size
    normalize: Flag = True
    row_fields: ClassVar[tuple[str, ...]] = ("features", "hidden")

    @model_validator(mode="after")
    def _has_enough_experts(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"top_k is {self.top_k}, but there are only {self.experts} experts")
        return self

    @property
    def drawn_inputs(self) -> tuple[str, ...]:
        return ("router_logits",)


class EmbeddingBag(_Operator):
    kind: Literal["embedding_bag"]
    features: Size
    rows: _Count
    """Of a typical table. A call may bring any."""
    reduce: Literal["sum", "mean", "max", "min"] = "sum"
    weighted: Flag = False

    @property
    def drawn_inputs(self) -> tuple[str, ...]:
        return ("indices",)


class GroupedMatmul(WithWeights):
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
    reduce: Literal["sum", "mean", "max", "min"] = "sum"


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

    typical: _Count


class Pages(_Fields):
    """A table's row has an entry for every `size` places of the ragged dimension `of`. Later entries are ignored."""

    of: Name
    size: Size


class Indices(_Fields):
    """An input of integers, each a position along a dimension."""

    dims: _Dims
    index_into: Name
    dtype: IntegerType | None = None
    """A call may bring any integer type."""
    skip: Annotated[int, Field(strict=True, ge=-MAX_INTEGER, le=MAX_INTEGER)] | None = None
    """A value that is allowed besides. A read through it gives 0."""
    pages: Pages | None = None


class TypedInput(_Fields):
    dims: _Dims
    dtype: Literal[FloatType, IntegerType, "bool", "int4"] | None = None
    """int4 is int8 that stays between -8 and 7."""


class Output(_Fields):
    name: Name
    dtype: Literal[FloatType, IntegerType, "bool"] | None = None
    dims: _Dims | None = None
    """For a scatter whose subscripts do not say them."""


def _form(value: object) -> str:
    return "object" if isinstance(value, dict | BaseModel) else "name" if isinstance(value, str) else "value"


def _input_form(value: object) -> str:
    indexes = isinstance(value, dict) and not value.keys().isdisjoint(("index_into", "skip", "pages"))
    return "index" if indexes or isinstance(value, Indices) else _form(value)


_Dimension = Annotated[
    Annotated[_Count, Tag("value")] | Annotated[Name, Tag("name")] | Annotated[CallSize, Tag("object")],
    Discriminator(_form),
]
_Input = Annotated[
    Annotated[_Dims, Tag("value")] | Annotated[Indices, Tag("index")] | Annotated[TypedInput, Tag("object")],
    Discriminator(_input_form, custom_error_type="input", custom_error_message="must be a list of dimensions"),
]
_Output = Annotated[
    Annotated[Name, Tag("name")] | Annotated[Output, Tag("object")],
    Discriminator(_form, custom_error_type="output", custom_error_message="must be a name, or an object with one"),
]


class Expression(_Operator):
    """Only its form is checked here. The service parses the statements."""

    kind: Literal["expression"]
    dims: Annotated[dict[Name, _Dimension], AtMost(MAX_NAMES)]
    inputs: Annotated[dict[Name, _Input], AtMost(MAX_NAMES)]
    compute: Annotated[tuple[_Statement, ...], Field(min_length=1), AtMost(MAX_STATEMENTS)]
    outputs: Annotated[tuple[_Output, ...], Field(min_length=1), AtMost(MAX_NAMES)] | None = None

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

    @property
    def drawn_inputs(self) -> tuple[str, ...]:
        return tuple(
            name
            for name, given in self.inputs.items()
            if not isinstance(given, TypedInput) or given.dtype in (None, *get_args(FloatType))
        )

    def canonical(self) -> dict[str, Any]:
        fields = super().canonical()
        for name, given in self.inputs.items():
            if isinstance(given, TypedInput) and given.dtype in (None, self.dtype):
                fields["inputs"][name] = list(given.dims)
        for at, output in enumerate(self.outputs or ()):
            if isinstance(output, Output) and output == Output(name=output.name):
                fields["outputs"][at] = output.name
        return fields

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
    storage: Literal["bfloat16"] | None = None
    """The type of the tensors that its products read and write. A job for a GPU gets it, if the precision permits."""
    texts: _Digest | None = None
    """The digest of texts that have been sent for it."""
    quality: Annotated[float, Field(strict=True, allow_inf_nan=False)] | None = None
    """The least mean cosine to float32's embeddings on those texts, or the least correlation with its scores."""
    import_seconds: ClassVar[float] = MAX_IMPORT_SECONDS

    @model_validator(mode="after")
    def _int8_is_asked_for(self) -> Self:
        if self.calibration and self.precision != "int8":
            raise ValueError(f"calibration picks scales for int8, and the precision is {self.precision or self.dtype}")
        if self.accelerator and self.precision != "int8":
            raise ValueError(f"an FPGA computes in int8, and the precision is {self.precision or self.dtype}")
        if self.storage and (self.accelerator or self.precision not in ("bfloat16", "int8")):
            raise ValueError("storage in bfloat16 needs a precision of bfloat16 or int8, and no accelerator")
        return self

    @model_validator(mode="after")
    def _quality_can_be_measured(self) -> Self:
        if self.texts and self.calibration:
            raise ValueError("texts give the calibration, so give texts or calibration, not both")
        if self.quality is None:
            return self
        if not 0 < self.quality < 1:
            raise ValueError(
                f"quality is a cosine or a correlation above 0 and below 1, such as 0.999, not {self.quality:g}: "
                "for float32's own results, leave it out"
            )
        if not self.texts:
            raise ValueError("quality is measured on texts: send some for the model, and give their digest as texts")
        if self.precision:
            raise ValueError("with a quality, the search chooses each layer's precision: leave precision out")
        return self


Operator = Annotated[
    Linear
    | Attention
    | PagedAttention
    | GroupedMatmul
    | Moe
    | EmbeddingBag
    | SegmentReduce
    | SegmentSoftmax
    | LayerNorm
    | Vgemm
    | Triangular
    | Expression
    | WholeModel,
    Field(discriminator="kind"),
]
