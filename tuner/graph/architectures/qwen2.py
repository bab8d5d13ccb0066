"""Qwen2: Llama with a bias on its queries, keys and values, whose upper layers may see only a window."""

from __future__ import annotations

from pydantic import NonNegativeInt, PositiveInt

from tuner.graph.architectures.llama import Llama, LlamaConfig


class Qwen2Config(LlamaConfig):
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: NonNegativeInt = 28
    """Despite its name, the first layer that has a window."""

    def has_bias(self, projection: str) -> bool:
        return projection in ("q_proj", "k_proj", "v_proj")

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def is_sliding(self, layer: int) -> bool:
        return self.window() is not None and layer >= self.max_window_layers


class Qwen2(Llama[Qwen2Config]):
    config_class = Qwen2Config
