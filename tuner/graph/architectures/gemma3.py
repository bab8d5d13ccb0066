"""Gemma 3's text model: Llama with a norm after each block as well as before it, and a window in most layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from pydantic import NonNegativeInt, PositiveInt

from tuner.graph import blocks
from tuner.graph.architectures.config import Positive, named
from tuner.graph.architectures.llama import DecoderConfig, Llama
from tuner.graph.architectures.rope import FULL, LayerType, Rope


class Gemma3Config(DecoderConfig):
    heads = ("SequenceClassification",)

    hidden_size: PositiveInt = 2304
    num_hidden_layers: NonNegativeInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    hidden_act: Annotated[str, named("hidden_activation")] = "gelu_pytorch_tanh"
    max_position_embeddings: PositiveInt = 131072
    query_pre_attn_scalar: Positive = 256
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = 6
    use_bidirectional_attention: bool | None = None
    rope_parameters: dict[LayerType, Rope | None] | None = None
    rope_theta: Positive = 1000000.0
    rope_local_base_freq: Positive = 10000.0
    final_logit_softcapping: Positive | None = None
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True

    @property
    def scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    @property
    def causal(self) -> bool | None:
        return False if self.use_bidirectional_attention else self.is_causal

    def window(self) -> int | None:
        if self.sliding_window and self.use_bidirectional_attention:
            return self.sliding_window // 2
        return self.sliding_window

    def is_sliding(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope(self, layer_type: LayerType) -> Rope:
        given = (self.rope_parameters or {}).get(layer_type) or Rope()
        if layer_type == FULL:
            return given.updated(self.rope_scaling).or_theta(self.rope_theta)
        return given.or_theta(self.rope_local_base_freq)

    def check(self) -> None:
        super().check()
        # transformers reads this cap and never applies it, so it is unclear which a model that sets it means.
        self.require(attn_logit_softcapping=None)


class Gemma3(Llama[Gemma3Config]):
    config_class = Gemma3Config
    norms_heads = True

    def embed(self, ids: str) -> str:
        return self.builder.add("multiply", super().embed(ids), self.builder.constant(self.config.hidden_size**0.5))

    def layer(self, name: str, x: str, layer_type: LayerType, keys: str | None) -> str:
        y = self.attention(f"{name}.self_attn", self.norm(f"{name}.input_layernorm", x), layer_type, keys)
        x = self.builder.add("add", self.norm(f"{name}.post_attention_layernorm", y), x)
        y = self.feed_forward(f"{name}.mlp", self.norm(f"{name}.pre_feedforward_layernorm", x))
        return self.builder.add("add", self.norm(f"{name}.post_feedforward_layernorm", y), x)

    def norm(self, name: str, x: str, heads: int = 1) -> str:
        """The checkpoint holds the weight less 1."""
        self.builder.origin = name
        weight = 1 + self.weights.get(f"{name}.weight", self.width_of(x) // heads)
        return blocks.rms_norm(self.builder, x, weight, self.config.rms_norm_eps, heads)

    def token_logits(self, x: str, ids: Sequence[int]) -> str:
        builder, logits = self.builder, super().token_logits(x, ids)
        if self.config.final_logit_softcapping is None:
            return logits
        cap = builder.constant(self.config.final_logit_softcapping)
        return builder.add("multiply", builder.add("tanh", builder.add("divide", logits, cap)), cap)
