"""Llama: causal pre-norm layers with RMS norms, rotary positions, grouped heads and a gated feed-forward.

Qwen and Gemma are written as changes to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from ragtune.errors import InputError
from tuner.graph import blocks
from tuner.graph.architectures.base import Network, Stored
from tuner.graph.architectures.config import ACTIVATIONS, Epsilon, Positive, check_activation
from tuner.graph.architectures.rope import FULL, LayerType, Rope, RotaryConfig, Rotations
from tuner.graph.builder import Builder

_WORDS = "embed_tokens"


class DecoderConfig(RotaryConfig):
    hidden_size: PositiveInt = 4096
    num_hidden_layers: NonNegativeInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: str = "silu"
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: Epsilon = 1e-6
    attention_bias: bool = False
    rope_theta: Positive = 10000.0
    is_causal: bool | None = None
    pad_token_id: int | None = None
    tie_word_embeddings: bool = False
    token_classification_bias: bool = True

    @property
    def prefix(self) -> str:
        return "transformer" if self.head == "QuestionAnswering" else "model"

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def causal(self) -> bool | None:
        """None if the file does not say, which is causal to transformers."""
        return self.is_causal

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias and projection in ("q_proj", "k_proj", "v_proj", "o_proj")

    def window(self) -> int | None:
        """Of a sliding layer. A causal one counts the query, and another has this many keys on each side."""
        return None

    def check(self) -> None:
        super().check()
        check_activation(self.hidden_act)
        if not self.head_size:
            raise InputError(f"{self.num_attention_heads} heads are more than the hidden size, {self.hidden_size}")
        if self.num_attention_heads % self.kv_heads:
            raise InputError(f"{self.kv_heads} key heads do not divide the {self.num_attention_heads} query heads")
        # Embedders bring code of their own mostly to drop the causal mask, and nothing else in their files shows it.
        if self.causal is None and (code := (self.auto_map or {}).get("AutoModel")):
            raise InputError(
                f"the model's own code ({code}, in auto_map) may let tokens see those after them, and ragtune never "
                'runs it; add "is_causal": false to config.json if it does, or "is_causal": true if it does not'
            )


class LlamaConfig(DecoderConfig):
    rope_parameters: Rope | None = None
    mlp_bias: bool = False

    def rope(self, layer_type: LayerType) -> Rope:
        return (self.rope_scaling or self.rope_parameters or Rope()).or_theta(self.rope_theta)

    def has_bias(self, projection: str) -> bool:
        return self.mlp_bias if projection in ("gate_proj", "up_proj", "down_proj") else self.attention_bias


Config = TypeVar("Config", bound=DecoderConfig)


class Llama(Network[Config]):
    config_class: type[DecoderConfig] = LlamaConfig
    norms_heads = False
    """Whether each head's queries and keys are normed before they are rotated."""

    def __init__(self, builder: Builder, config: Config, weights: Stored) -> None:
        super().__init__(builder, config, weights)
        self.longest = config.max_position_embeddings
        self._rotate = Rotations(builder, config, config.head_size)

    def encode(self, ids: str, *, pairs: bool, keys: str | None) -> str:
        x = self.limited(self.embed(ids))
        for number in range(self.config.num_hidden_layers):
            x = self.layer(f"layers.{number}", x, self.config.layer_type(number), keys)
        return self.norm("norm", x)

    def logits(self, head: str, x: str) -> str:
        if head == "SequenceClassification":
            return self.dense("score", self._last_token(x), bias=False)
        if head == "TokenClassification":
            return self.dense("score", x, bias=self.config.token_classification_bias)
        return self.dense("qa_outputs", x)

    def token_logits(self, x: str, ids: Sequence[int]) -> str:
        is_tied = self.config.tie_word_embeddings and not self.weights.has("lm_head.weight")
        words = self.weights.get(f"{_WORDS if is_tied else 'lm_head'}.weight", None, self.config.hidden_size)
        if outside := [one for one in ids if not 0 <= one < len(words)]:
            raise InputError(f"the token {outside[0]} is outside the model's vocabulary of {len(words)}")
        self.builder.origin = "lm_head"
        return self.builder.add("linear", x, self.builder.constant(words[list(ids)], "lm_head.weight"))

    def embed(self, ids: str) -> str:
        return self.look_up(_WORDS, ids, self.config.hidden_size)

    def layer(self, name: str, x: str, layer_type: LayerType, keys: str | None) -> str:
        y = self.attention(f"{name}.self_attn", self.norm(f"{name}.input_layernorm", x), layer_type, keys)
        x = self.builder.add("add", y, x)
        y = self.feed_forward(f"{name}.mlp", self.norm(f"{name}.post_attention_layernorm", x))
        return self.builder.add("add", y, x)

    def attention(self, name: str, x: str, layer_type: LayerType, keys: str | None) -> str:
        config, causal = self.config, self.config.causal is not False
        heads, kv_heads = config.num_attention_heads, config.kv_heads
        q = self._project(name, "q_proj", x, heads * config.head_size)
        k, v = (self._project(name, part, x, kv_heads * config.head_size) for part in ("k_proj", "v_proj"))
        if self.norms_heads:
            q, k = self.norm(f"{name}.q_norm", q, heads), self.norm(f"{name}.k_norm", k, kv_heads)
        self.builder.origin = name
        q, k = self._rotate(q, heads, layer_type), self._rotate(k, kv_heads, layer_type)
        window = None
        if layer_type != FULL:
            if (size := config.window()) is None:
                raise InputError(f"layer_types gives {name} a window, but no sliding_window is in use")
            window = (size - 1, 0) if causal else (size, size)
        y = blocks.attention(
            self.builder,
            q,
            k,
            v,
            heads=heads,
            kv_heads=kv_heads,
            scale=config.scale,
            causal=causal,
            window=window,
            keys=keys,
        )
        return self._project(name, "o_proj", y, config.hidden_size)

    def feed_forward(self, name: str, x: str) -> str:
        gate = self._project(name, "gate_proj", x)
        up = self._project(name, "up_proj", x, self.width_of(gate))
        y = blocks.gated(self.builder, gate, up, ACTIVATIONS[self.config.hidden_act])
        return self._project(name, "down_proj", y, self.config.hidden_size)

    def norm(self, name: str, x: str, heads: int = 1) -> str:
        return self.rms_norm(name, x, self.config.rms_norm_eps, heads=heads)

    def _project(self, name: str, projection: str, x: str, width: int | None = None) -> str:
        return self.dense(f"{name}.{projection}", x, width, bias=self.config.has_bias(projection))

    def _last_token(self, x: str) -> str:
        """The last that is not `pad_token_id`, even where the text itself ends with that token, or else the first."""
        builder, pad_id = self.builder, self.config.pad_token_id
        builder.origin = "score"
        counts = np.ones((len(self.weights.get(f"{_WORDS}.weight", None, None)), 1), np.float32)
        if pad_id is None or not 0 <= pad_id < len(counts):
            return builder.add("pool", x, how="last")
        counts[pad_id] = 0
        marks = builder.add("gather", builder.constant(counts, "not_padding"), "input_ids")
        return builder.add("pool", x, builder.add("last_marked", marks), how="at")
