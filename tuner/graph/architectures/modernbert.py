"""ModernBERT: pre-norm layers with rotary positions and a gated feed-forward, most of which see only a window."""

from __future__ import annotations

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from tuner.graph import blocks
from tuner.graph.architectures.base import Network, Stored
from tuner.graph.architectures.config import ACTIVATIONS, CLASSIFIERS, Epsilon, Positive, check_activation, check_heads
from tuner.graph.architectures.rope import FULL, LayerType, Rope, RotaryConfig, Rotations
from tuner.graph.builder import Builder

_WORDS = "embeddings.tok_embeddings"


class ModernBertConfig(RotaryConfig):
    heads = (*CLASSIFIERS, "MaskedLM")

    hidden_size: PositiveInt = 768
    num_hidden_layers: NonNegativeInt = 22
    num_attention_heads: PositiveInt = 12
    hidden_activation: str = "gelu"
    max_position_embeddings: PositiveInt = 8192
    norm_eps: Epsilon = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    global_attn_every_n_layers: PositiveInt = 3
    local_attention: NonNegativeInt = 128
    """The whole window, without the query."""
    sliding_window: NonNegativeInt | None = None
    """One side of it."""
    rope_parameters: dict[LayerType, Rope | None] | None = None
    global_rope_theta: Positive = 160000.0
    local_rope_theta: Positive = 10000.0
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: str = "gelu"
    classifier_bias: bool = False
    decoder_bias: bool = True
    tie_word_embeddings: bool = True

    def rope(self, layer_type: LayerType) -> Rope:
        given = (self.rope_parameters or {}).get(layer_type) or Rope()
        theta = self.global_rope_theta if layer_type == FULL else self.local_rope_theta
        return given.updated(self.rope_scaling).or_theta(theta)

    def is_sliding(self, layer: int) -> bool:
        return layer % self.global_attn_every_n_layers != 0

    def check(self) -> None:
        super().check()
        self.require(is_causal=False)
        check_activation(self.hidden_activation)
        check_activation(self.classifier_activation)
        check_heads(self.num_attention_heads, self.hidden_size)


class ModernBert(Network[ModernBertConfig]):
    config_class = ModernBertConfig

    def __init__(self, builder: Builder, config: ModernBertConfig, weights: Stored) -> None:
        super().__init__(builder, config, weights)
        self.longest = config.max_position_embeddings
        self._head_size = config.hidden_size // config.num_attention_heads
        self._rotate = Rotations(builder, config, self._head_size)

    def encode(self, ids: str, *, pairs: bool, keys: str | None) -> str:
        x = self._norm("embeddings.norm", self.limited(self.look_up(_WORDS, ids, self.config.hidden_size)))
        for number in range(self.config.num_hidden_layers):
            name = f"layers.{number}"
            y = self._norm(f"{name}.attn_norm", x) if number else x
            x = self.builder.add("add", self._attention(f"{name}.attn", y, self.config.layer_type(number), keys), x)
            x = self.builder.add("add", self._feed_forward(f"{name}.mlp", self._norm(f"{name}.mlp_norm", x)), x)
        return self._norm("final_norm", x)

    def logits(self, head: str, x: str) -> str:
        config = self.config
        self.builder.origin = "head"
        if head == "SequenceClassification":
            x = self.builder.add("pool", x, how="first" if config.classifier_pooling == "cls" else "mean")
        x = self.dense("head.dense", x, config.hidden_size, bias=config.classifier_bias)
        x = self._norm("head.norm", self.builder.add(ACTIVATIONS[config.classifier_activation], x))
        if head != "MaskedLM":
            return self.dense("classifier", x)
        tied_to = _WORDS if config.tie_word_embeddings else None
        return self.vocabulary_logits("decoder", x, tied_to, ["decoder.bias"] if config.decoder_bias else [])

    def _attention(self, name: str, x: str, layer_type: LayerType, keys: str | None) -> str:
        config, heads = self.config, self.config.num_attention_heads
        q, k, v = self.split(self.dense(f"{name}.Wqkv", x, 3 * config.hidden_size, bias=config.attention_bias), 3)
        self.builder.origin = name
        q, k = (self._rotate(each, heads, layer_type) for each in (q, k))
        side = config.local_attention // 2 if config.sliding_window is None else config.sliding_window
        window = None if layer_type == FULL else (side, side)
        y = blocks.attention(self.builder, q, k, v, heads=heads, scale=self._head_size**-0.5, window=window, keys=keys)
        return self.dense(f"{name}.Wo", y, config.hidden_size, bias=config.attention_bias)

    def _feed_forward(self, name: str, x: str) -> str:
        gate, up = self.split(self.dense(f"{name}.Wi", x, bias=self.config.mlp_bias), 2)
        y = blocks.gated(self.builder, gate, up, ACTIVATIONS[self.config.hidden_activation])
        return self.dense(f"{name}.Wo", y, self.config.hidden_size, bias=self.config.mlp_bias)

    def _norm(self, name: str, x: str) -> str:
        return self.layer_norm(name, x, self.config.norm_eps, bias=self.config.norm_bias)
