"""nomic-bert: BERT's post-norm layers, with rotary positions, a gated feed-forward and no biases.

Its settings and its weights each have two sets of names: those of its authors' code, and those of transformers.
"""

from __future__ import annotations

from typing import Annotated, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from tuner.graph import blocks
from tuner.graph.architectures.base import Network, Stored
from tuner.graph.architectures.config import ACTIVATIONS, Epsilon, Positive, check_activation, check_heads, named
from tuner.graph.architectures.rope import LayerType, Rope, RotaryConfig, Rotations
from tuner.graph.builder import Builder

_WORDS = "embeddings.word_embeddings"
_AUTHORS_NAMES = {
    "layers": "encoder.layers",
    "embeddings.LayerNorm": "emb_ln",
    "self_attn": "attn",
    "o_proj": "out_proj",
    "gate_proj": "fc12",
    "up_proj": "fc11",
    "down_proj": "fc2",
    "post_attention_layernorm": "norm1",
    "post_mlp_layernorm": "norm2",
}


class NomicBertConfig(RotaryConfig):
    heads = ("SequenceClassification", "TokenClassification", "MaskedLM")

    hidden_size: Annotated[PositiveInt, named("hidden_size", "n_embd")] = 768
    num_hidden_layers: Annotated[NonNegativeInt, named("num_hidden_layers", "n_layer")] = 12
    num_attention_heads: Annotated[PositiveInt, named("num_attention_heads", "n_head")] = 12
    head_dim: PositiveInt | None = None
    hidden_act: str = "silu"
    layer_norm_eps: Annotated[Epsilon, named("layer_norm_eps", "layer_norm_epsilon")] = 1e-12
    max_position_embeddings: Annotated[PositiveInt, named("max_position_embeddings", "n_positions")] = 2048
    rope_theta: Annotated[Positive, named("rope_theta", "rotary_emb_base")] = 1000.0
    rope_parameters: Rope | None = None
    rotary_scaling_factor: Positive | None = None
    max_trained_positions: PositiveInt = 2048
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _without_dynamic_scaling(self) -> Self:
        """With a scaling factor, the frequencies of a longer sequence than it was trained on depend on its length."""
        if self.rotary_scaling_factor:
            self.max_position_embeddings = min(self.max_position_embeddings, self.max_trained_positions)
        return self

    @property
    def prefix(self) -> str:
        return "nomic_bert"

    def rope(self, layer_type: LayerType) -> Rope:
        return (self.rope_scaling or self.rope_parameters or Rope()).or_theta(self.rope_theta)

    def check(self) -> None:
        super().check()
        self.require(activation_function="swiglu", prenorm=False, parallel_block=False, use_rms_norm=False)
        self.require(qkv_proj_bias=False, mlp_fc1_bias=False, mlp_fc2_bias=False, norm_mlp=False)
        self.require(rotary_emb_fraction=1, rotary_emb_interleaved=False, rotary_emb_scale_base=None)
        self.require(causal=False, is_causal=False, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        self.require(moe_every_n_layers=0, num_heads_kv=self.num_attention_heads, rotary_head_dim=False)
        check_activation(self.hidden_act)
        if self.head_dim is None:
            check_heads(self.num_attention_heads, self.hidden_size)


class NomicBert(Network[NomicBertConfig]):
    config_class = NomicBertConfig

    def __init__(self, builder: Builder, config: NomicBertConfig, weights: Stored) -> None:
        super().__init__(builder, config, weights)
        self.longest = config.max_position_embeddings
        self._head_size = config.head_dim or config.hidden_size // config.num_attention_heads
        self._rotate = Rotations(builder, config, self._head_size)
        self._has_authors_names = weights.has("emb_ln.weight")

    def encode(self, ids: str, *, pairs: bool, keys: str | None) -> str:
        add, width, own = self.builder.add, self.config.hidden_size, self._own
        x = self.limited(self.look_up(_WORDS, ids, width))
        x = add("add", x, self.token_types("embeddings.token_type_embeddings", width, pairs=pairs))
        x = self._norm(own("embeddings.LayerNorm"), x)
        for number in range(self.config.num_hidden_layers):
            name = f"{own('layers')}.{number}"
            y = self._attention(f"{name}.{own('self_attn')}", x, keys)
            x = self._norm(f"{name}.{own('post_attention_layernorm')}", add("add", y, x))
            y = self._feed_forward(f"{name}.mlp", x)
            x = self._norm(f"{name}.{own('post_mlp_layernorm')}", add("add", y, x))
        return x

    def logits(self, head: str, x: str) -> str:
        add = self.builder.add
        if head == "MaskedLM":
            x = add(ACTIVATIONS[self.config.hidden_act], self.dense("cls.predictions.transform.dense", x))
            x = self._norm("cls.predictions.transform.layer_norm", x)
            tied_to = _WORDS if self.config.tie_word_embeddings else None
            biases = ("cls.predictions.decoder.bias", "cls.predictions.bias")
            return self.vocabulary_logits("cls.predictions.decoder", x, tied_to, biases)
        if head == "SequenceClassification":
            self.builder.origin = "pooler.dense"
            x = add("tanh", self.dense("pooler.dense", add("pool", x, how="first")))
        return self.dense("classifier", x)

    def _attention(self, name: str, x: str, keys: str | None) -> str:
        heads = self.config.num_attention_heads
        width = heads * self._head_size
        if self._has_authors_names:
            q, k, v = self.split(self.dense(f"{name}.Wqkv", x, 3 * width, bias=False), 3)
        else:
            q, k, v = (self.dense(f"{name}.{part}_proj", x, width, bias=False) for part in "qkv")
        self.builder.origin = name
        q, k = self._rotate(q, heads), self._rotate(k, heads)
        y = blocks.attention(self.builder, q, k, v, heads=heads, scale=self._head_size**-0.5, keys=keys)
        return self.dense(f"{name}.{self._own('o_proj')}", y, self.config.hidden_size, bias=False)

    def _feed_forward(self, name: str, x: str) -> str:
        gate = self.dense(f"{name}.{self._own('gate_proj')}", x, bias=False)
        up = self.dense(f"{name}.{self._own('up_proj')}", x, self.width_of(gate), bias=False)
        y = blocks.gated(self.builder, gate, up, ACTIVATIONS[self.config.hidden_act])
        return self.dense(f"{name}.{self._own('down_proj')}", y, self.config.hidden_size, bias=False)

    def _norm(self, name: str, x: str) -> str:
        return self.layer_norm(name, x, self.config.layer_norm_eps)

    def _own(self, name: str) -> str:
        """This checkpoint's name for one of transformers'."""
        return _AUTHORS_NAMES[name] if self._has_authors_names else name
