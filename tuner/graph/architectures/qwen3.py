"""Qwen3: Qwen2 with a norm on each head's queries and keys in place of their bias."""

from __future__ import annotations

from pydantic import PositiveInt

from tuner.graph.architectures.llama import DecoderConfig, Llama
from tuner.graph.architectures.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config):
    head_dim: PositiveInt = 128

    def has_bias(self, projection: str) -> bool:
        return DecoderConfig.has_bias(self, projection)


class Qwen3(Llama[Qwen3Config]):
    config_class = Qwen3Config
    norms_heads = True
