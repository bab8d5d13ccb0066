"""The operators that a workload can name, and their fields."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Size = Annotated[int, Field(strict=True, ge=1, le=2**20)]
Flag = Annotated[bool, Field(strict=True)]


class _Operator(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    dtype: Literal["float32"] = "float32"
    precision: Literal["float32"] | None = None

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
    window: None = None
    cross: Literal[False] = False

    @model_validator(mode="after")
    def _heads_share_evenly(self) -> Self:
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide heads: {self.kv_heads} does not divide {self.heads}")
        return self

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


Operator = Annotated[Linear | Attention | GroupedMatmul, Field(discriminator="kind")]
