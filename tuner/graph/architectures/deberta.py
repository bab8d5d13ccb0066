"""DeBERTa v2 and v3: BERT's layers, whose scores also relate each query and key to the distance between them."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from tuner.graph import blocks
from tuner.graph.architectures.base import Network, Stored
from tuner.graph.architectures.buckets import deberta_buckets
from tuner.graph.architectures.config import (
    ACTIVATIONS,
    CLASSIFIERS,
    MOST_DISTANCE,
    Epsilon,
    NetworkConfig,
    check_activation,
    check_heads,
)
from tuner.graph.builder import Builder

_WORDS = "embeddings.word_embeddings"


def _listed(given: Any) -> Any:
    """A list, which files also write as "p2c|c2p"."""
    return [part.strip() for part in given.lower().split("|")] if isinstance(given, str) else given or []


class DebertaConfig(NetworkConfig):
    heads = (*CLASSIFIERS, "MaskedLM")

    hidden_size: PositiveInt = 1536
    embedding_size: PositiveInt | None = None
    num_hidden_layers: NonNegativeInt = 24
    num_attention_heads: PositiveInt = 24
    hidden_act: str = "gelu"
    layer_norm_eps: Epsilon = 1e-7
    type_vocab_size: NonNegativeInt = 0
    max_position_embeddings: int = Field(512, gt=0, le=MOST_DISTANCE)
    position_biased_input: bool = True
    relative_attention: bool = False
    max_relative_positions: int = Field(-1, le=MOST_DISTANCE)
    position_buckets: int = -1
    pos_att_type: Annotated[list[Literal["c2p", "p2c", "none"]], BeforeValidator(_listed)] = Field(default_factory=list)
    norm_rel_ebd: Annotated[list[Literal["layer_norm", "none"]], BeforeValidator(_listed)] = Field(default_factory=list)
    share_att_key: bool = False
    conv_kernel_size: NonNegativeInt = 0
    conv_groups: PositiveInt = 1
    conv_act: str = "tanh"
    pooler_hidden_act: str = "gelu"
    legacy: bool = True
    tie_word_embeddings: bool = True

    @property
    def prefix(self) -> str:
        return "deberta"

    @property
    def max_distance(self) -> int:
        return self.max_relative_positions if self.max_relative_positions > 0 else self.max_position_embeddings

    @property
    def span(self) -> int:
        """The buckets on each side."""
        return self.position_buckets if self.position_buckets > 0 else self.max_distance

    def check(self) -> None:
        for name in (self.hidden_act, self.pooler_hidden_act, self.conv_act):
            check_activation(name)
        check_heads(self.num_attention_heads, self.hidden_size)
        self.require(attention_head_size=self.hidden_size // self.num_attention_heads)
        if self.conv_kernel_size and (self.conv_kernel_size % 2 == 0 or self.hidden_size % self.conv_groups):
            raise InputError("conv_kernel_size must be odd, and conv_groups must divide the hidden size")
        is_bucketed = self.relative_attention and self.position_buckets > 0
        if is_bucketed and not (self.span % 2 == 0 and 2 <= self.span // 2 < self.max_distance - 1):
            most = 2 * self.max_distance - 4
            raise InputError(f"position_buckets must be an even number from 4 to {most}, not {self.position_buckets}")


class Deberta(Network[DebertaConfig]):
    config_class = DebertaConfig

    def __init__(self, builder: Builder, config: DebertaConfig, weights: Stored) -> None:
        super().__init__(builder, config, weights)
        self._width = config.hidden_size
        # sentence-transformers cuts text there even if no table of positions limits the ids.
        self.longest = config.max_position_embeddings

    def encode(self, ids: str, *, pairs: bool, keys: str | None) -> str:
        if keys:
            raise InputError(
                "DeBERTa's mask blanks a token's query as well as its key, so a token that the others do not see "
                "has no state; query expansion without attention to it is not supported"
            )
        x = embedded = self._embed(ids, pairs=pairs)
        distances = self._distances()
        for number in range(self.config.num_hidden_layers):
            x = self._layer(f"encoder.layer.{number}", x, distances)
            if number == 0 and self.config.conv_kernel_size:
                x = self._norm("encoder.conv.LayerNorm", self.builder.add("add", self._convolve(embedded), x))
        return x

    def logits(self, head: str, x: str) -> str:
        add = self.builder.add
        if head == "MaskedLM":
            return self._predict(x)
        if head == "SequenceClassification":
            self.builder.origin = "pooler.dense"
            x = add(ACTIVATIONS[self.config.pooler_hidden_act], self.dense("pooler.dense", add("pool", x, how="first")))
        return self.dense("qa_outputs" if head == "QuestionAnswering" else "classifier", x)

    def _predict(self, x: str) -> str:
        name = "cls.predictions" if self.config.legacy else "lm_predictions.lm_head"
        transform = f"{name}.transform" if self.config.legacy else name
        x = self.builder.add(ACTIVATIONS[self.config.hidden_act], self.dense(f"{transform}.dense", x))
        tied_to = _WORDS if self.config.tie_word_embeddings or not self.config.legacy else None
        biases = (f"{name}.decoder.bias", f"{name}.bias")
        return self.vocabulary_logits(f"{name}.decoder", self._norm(f"{transform}.LayerNorm", x), tied_to, biases)

    def _embed(self, ids: str, *, pairs: bool) -> str:
        add, width = self.builder.add, self.config.embedding_size or self._width
        x = self.look_up(_WORDS, ids, width)
        if self.config.position_biased_input:
            x = add("add", x, self.look_up("embeddings.position_embeddings", add("positions", start=0), width))
        if self.config.type_vocab_size:
            x = add("add", x, self.token_types("embeddings.token_type_embeddings", width, pairs=pairs))
        if width != self._width:
            x = self.dense("embeddings.embed_proj", x, self._width, bias=False)
        return self._norm("embeddings.LayerNorm", x)

    def _distances(self) -> Array | None:
        """Each bucket's embedding. It depends on no input, so it and its projections are computed here, once."""
        if not self.config.relative_attention:
            return None
        table = self.weights.get("encoder.rel_embeddings.weight", 2 * self.config.span, self._width).astype(np.float64)
        if "layer_norm" not in self.config.norm_rel_ebd:
            return table
        weight, bias = (self.weights.get(f"encoder.LayerNorm.{part}", self._width) for part in ("weight", "bias"))
        deviation = np.sqrt(table.var(-1, keepdims=True) + self.config.layer_norm_eps)
        return np.asarray((table - table.mean(-1, keepdims=True)) / deviation * weight + bias)

    def _relative(self, name: str, distances: Array) -> blocks.Relative:
        config = self.config

        def projected(term: str, part: str) -> Array | None:
            if term not in config.pos_att_type:
                return None
            layer = f"{name}.{part}_proj" if config.share_att_key else f"{name}.pos_{part}_proj"
            weight = self.weights.get(f"{layer}.weight", self._width, self._width).astype(np.float64)
            return np.asarray(distances @ weight.T + self.weights.get(f"{layer}.bias", self._width), np.float32)

        buckets = deberta_buckets(config.span, config.max_distance if config.position_buckets > 0 else None)
        return blocks.Relative(buckets, keys=projected("c2p", "key"), queries=projected("p2c", "query"))

    def _layer(self, name: str, x: str, distances: Array | None) -> str:
        builder, heads, attention = self.builder, self.config.num_attention_heads, f"{name}.attention.self"
        q, k, v = (self.dense(f"{attention}.{part}_proj", x, self._width) for part in ("query", "key", "value"))
        builder.origin = f"{name}.attention"
        terms = 1 + len({"c2p", "p2c"}.intersection(self.config.pos_att_type))
        relative = None if distances is None else self._relative(attention, distances)
        scale = (terms * self._width // heads) ** -0.5
        y = blocks.attention(builder, q, k, v, heads=heads, scale=scale, relative=relative)
        y = self.dense(f"{name}.attention.output.dense", y, self._width)
        x = self._norm(f"{name}.attention.output.LayerNorm", builder.add("add", y, x))
        y = builder.add(ACTIVATIONS[self.config.hidden_act], self.dense(f"{name}.intermediate.dense", x))
        y = self.dense(f"{name}.output.dense", y, self._width)
        return self._norm(f"{name}.output.LayerNorm", builder.add("add", y, x))

    def _convolve(self, x: str) -> str:
        """Over the tokens, as one product with each token's neighbours side by side."""
        builder, size, name = self.builder, self.config.conv_kernel_size, "encoder.conv.conv"
        builder.origin, group = name, self._width // self.config.conv_groups
        filters = self.weights.get(f"{name}.weight", self._width, group, size)
        matrix = np.zeros((self._width, size, self._width), filters.dtype)
        for start in range(0, self._width, group):
            own = slice(start, start + group)
            matrix[own, :, own] = filters[own].transpose(0, 2, 1)
        weight = builder.constant(matrix.reshape(self._width, -1), f"{name}.weight")
        y = builder.add("linear", builder.add("neighbours", x, size=size), weight)
        y = builder.add("add", y, builder.constant(self.weights.get(f"{name}.bias", self._width), f"{name}.bias"))
        return builder.add(ACTIVATIONS[self.config.conv_act], y)

    def _norm(self, name: str, x: str) -> str:
        return self.layer_norm(name, x, self.config.layer_norm_eps)
