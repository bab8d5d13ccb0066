"""T5's encoder: pre-norm layers whose only sense of position is a bias by distance, which they all share."""

from __future__ import annotations

from pydantic import Field, PositiveInt

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from tuner.graph import blocks
from tuner.graph.architectures.base import Network
from tuner.graph.architectures.buckets import t5_buckets
from tuner.graph.architectures.config import ACTIVATIONS, MOST_DISTANCE, Epsilon, NetworkConfig, check_activation


class T5Config(NetworkConfig):
    heads = ("TokenClassification",)
    """Its other heads read the decoder."""

    d_model: PositiveInt = 512
    d_kv: PositiveInt = 64
    num_layers: PositiveInt = 6
    num_heads: PositiveInt = 8
    relative_attention_num_buckets: int = Field(32, ge=4)
    relative_attention_max_distance: int = Field(128, le=MOST_DISTANCE)
    layer_norm_epsilon: Epsilon = 1e-6
    feed_forward_proj: str = "relu"
    dense_act_fn: str | None = None
    is_gated_act: bool | None = None
    """transformers derives these two from `feed_forward_proj` and saves them. What a file says of them prevails."""

    @property
    def prefix(self) -> str:
        return "transformer"

    @property
    def is_gated(self) -> bool:
        return self.feed_forward_proj.startswith("gated-") if self.is_gated_act is None else self.is_gated_act

    @property
    def activation(self) -> str:
        derived = (
            "gelu_new" if self.feed_forward_proj == "gated-gelu" else self.feed_forward_proj.removeprefix("gated-")
        )
        return self.dense_act_fn or derived

    def check(self) -> None:
        self.require(is_decoder=False, is_causal=False)
        check_activation(self.activation)
        if self.relative_attention_max_distance <= (exact := self.relative_attention_num_buckets // 4):
            raise InputError(f"relative_attention_max_distance must be above {exact}, a quarter of the buckets")


class T5(Network[T5Config]):
    config_class = T5Config
    longest = MOST_DISTANCE

    def encode(self, ids: str, *, pairs: bool, keys: str | None) -> str:
        config, add = self.config, self.builder.add
        x = self.look_up("shared" if self.weights.has("shared.weight") else "encoder.embed_tokens", ids, config.d_model)
        count, name = config.relative_attention_num_buckets, "encoder.block.0.layer.0.SelfAttention"
        table = self.weights.get(f"{name}.relative_attention_bias.weight", count, config.num_heads)
        bias = table[t5_buckets(count, config.relative_attention_max_distance)].T
        for number in range(config.num_layers):
            first, second = (f"encoder.block.{number}.layer.{part}" for part in (0, 1))
            y = self._attention(f"{first}.SelfAttention", self._norm(f"{first}.layer_norm", x), bias, keys)
            x = add("add", y, x)
            x = add("add", self._feed_forward(f"{second}.DenseReluDense", self._norm(f"{second}.layer_norm", x)), x)
        return self._norm("encoder.final_layer_norm", x)

    def logits(self, head: str, x: str) -> str:
        return self.dense("classifier", x)

    def _attention(self, name: str, x: str, bias: Array, keys: str | None) -> str:
        heads = self.config.num_heads
        q, k, v = (self.dense(f"{name}.{part}", x, heads * self.config.d_kv, bias=False) for part in "qkv")
        self.builder.origin = name
        y = blocks.attention(self.builder, q, k, v, heads=heads, scale=1.0, bias=bias, keys=keys)
        return self.dense(f"{name}.o", y, self.config.d_model, bias=False)

    def _feed_forward(self, name: str, x: str) -> str:
        activation = ACTIVATIONS[self.config.activation]
        if self.config.is_gated:
            gate = self.dense(f"{name}.wi_0", x, bias=False)
            up = self.dense(f"{name}.wi_1", x, self.width_of(gate), bias=False)
            y = blocks.gated(self.builder, gate, up, activation)
        else:
            y = self.builder.add(activation, self.dense(f"{name}.wi", x, bias=False))
        return self.dense(f"{name}.wo", y, self.config.d_model, bias=False)

    def _norm(self, name: str, x: str) -> str:
        return self.rms_norm(name, x, self.config.layer_norm_epsilon)
