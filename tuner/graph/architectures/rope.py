"""Rotary positions: their settings in a config.json, and the frequencies that follow from them."""

from __future__ import annotations

import math
from typing import Annotated, Literal, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from tuner.graph import blocks
from tuner.graph.architectures.config import NetworkConfig, Positive, named
from tuner.graph.builder import Builder

LayerType = Literal["full_attention", "sliding_attention"]
FULL: LayerType = "full_attention"
SLIDING: LayerType = "sliding_attention"

# "dynamic" departs from "default" only past max_position_embeddings, and no sequence may be that long.
_TYPES = ("default", "linear", "llama3", "yarn", "dynamic")


class Rope(BaseModel):
    model_config = ConfigDict(extra="allow")

    rope_type: Annotated[str, named("rope_type", "type")] = "default"
    rope_theta: Positive | None = None
    factor: Positive | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Positive | None = None
    mscale_all_dim: Positive | None = None
    truncate: bool = True

    def updated(self, other: Rope | None) -> Rope:
        return self.model_copy(update=other.model_dump(exclude_unset=True)) if other else self

    def or_theta(self, theta: float) -> Rope:
        return self.model_copy(update={"rope_theta": self.rope_theta or theta})

    def check(self) -> None:
        if self.rope_type not in _TYPES:
            raise InputError(f"the rope_type {self.rope_type!r} is not supported; the types are {', '.join(_TYPES)}")
        if unknown := (self.model_extra or {}).keys() - {"type"}:
            raise InputError(f"the rotary setting {min(unknown)} is not supported")
        if self.partial_rotary_factor not in (None, 1):
            raise InputError(f"partial_rotary_factor {self.partial_rotary_factor} is not supported, only 1")
        needed = {"linear": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}
        if lacking := [name for name in needed.get(self.rope_type, ()) if getattr(self, name) is None]:
            raise InputError(f"the rope_type {self.rope_type!r} needs the setting {lacking[0]}")
        if self.rope_type == "llama3" and (self.high_freq_factor or 0) <= (self.low_freq_factor or 0):
            raise InputError("high_freq_factor must be above low_freq_factor")
        if self.rope_theta is not None and self.rope_theta <= 1:
            raise InputError(f"rope_theta must be above 1, not {self.rope_theta}")

    def angles(self, builder: Builder, head_size: int, longest: int) -> blocks.RotaryAngles:
        """In float32, as the original has them: at position 8,192, a frequency's last bit turns an angle by 5e-4."""
        assert self.rope_theta is not None
        if head_size % 2:
            raise InputError(f"rotary positions turn pairs, but a head has {head_size} features")
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
        periods = (float(np.float32(self.rope_theta)) ** exponents.astype(np.float64)).astype(np.float32)
        trained = self.original_max_position_embeddings or longest
        factor = self.factor or longest / trained
        frequencies, scale = 1 / periods, 1.0
        if self.rope_type == "linear":
            frequencies = frequencies / factor
        elif self.rope_type == "llama3":
            frequencies = self._llama3(frequencies, factor, trained)
        elif self.rope_type == "yarn":
            kept = self._yarn_kept(head_size, trained)
            frequencies = 1 / (factor * periods) * (1 - kept) + frequencies * kept
            scale = self._yarn_scale(factor)
        builder.origin = "rotary_emb"
        return blocks.rotary_angles(builder, frequencies, scale)

    def _llama3(self, frequencies: Array, factor: float, trained: int) -> Array:
        """Pairs that turned often in training keep their frequency, slow ones are slowed, and the rest lie between."""
        assert self.low_freq_factor and self.high_freq_factor
        turns = trained / (2 * math.pi / frequencies)
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return np.asarray((1 - kept) * frequencies / factor + kept * frequencies)

    def _yarn_kept(self, head_size: int, trained: int) -> Array:
        """Each pair's share of its own frequency. It falls from 1 to 0 between two counts of turns in training."""
        assert self.rope_theta is not None
        first, last = (
            head_size / 2 * math.log(trained / (2 * math.pi * turns), self.rope_theta)
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_size - 1)
        pairs = np.arange(head_size // 2, dtype=np.float32)
        return np.asarray(1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1))

    def _yarn_scale(self, factor: float) -> float:
        if self.attention_factor:
            return self.attention_factor
        growth = 0.1 * math.log(max(factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth


class RotaryConfig(NetworkConfig):
    """transformers 5 writes `rope_parameters`. Older files have a base and `rope_scaling`."""

    max_position_embeddings: PositiveInt
    num_hidden_layers: int
    rope_scaling: Rope | None = None
    layer_types: list[LayerType] | None = None

    def rope(self, layer_type: LayerType) -> Rope:
        """With its `rope_theta`."""
        raise NotImplementedError

    def is_sliding(self, layer: int) -> bool:
        """In a file without `layer_types`."""
        return False

    def layer_type(self, layer: int) -> LayerType:
        if self.layer_types is not None:
            return self.layer_types[layer]
        return SLIDING if self.is_sliding(layer) else FULL

    def check(self) -> None:
        self.require(partial_rotary_factor=1, original_max_position_embeddings=None)
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise InputError(f"layer_types lists {len(self.layer_types)} layers of {self.num_hidden_layers}")
        for layer_type in get_args(LayerType):
            self.rope(layer_type).check()


class Rotations:
    """Rotates queries and keys. Layers with the same settings share their angles."""

    def __init__(self, builder: Builder, config: RotaryConfig, head_size: int) -> None:
        self._builder, self._config, self._head_size = builder, config, head_size
        self._angles: dict[str, blocks.RotaryAngles] = {}

    def __call__(self, x: str, heads: int, layer_type: LayerType = FULL) -> str:
        rope, origin = self._config.rope(layer_type), self._builder.origin
        if (key := rope.model_dump_json()) not in self._angles:
            self._angles[key] = rope.angles(self._builder, self._head_size, self._config.max_position_embeddings)
            self._builder.origin = origin
        return blocks.rotary(self._builder, x, self._angles[key], heads)
