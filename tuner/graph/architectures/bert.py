"""BERT and its relatives: stacks of post-norm layers with learned positions, under different names."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from tuner.graph import blocks
from tuner.graph.architectures.base import Network, Stored
from tuner.graph.architectures.buckets import t5_buckets
from tuner.graph.architectures.config import (
    ACTIVATIONS,
    CLASSIFIERS,
    Epsilon,
    NetworkConfig,
    check_activation,
    check_heads,
    named,
)
from tuner.graph.builder import Builder

_WORDS = "embeddings.word_embeddings"


@dataclass(frozen=True)
class Predictor:
    """The head of a masked language model: a linear layer, an activation, a norm, and the product with the words."""

    dense: str
    norm: str
    decoder: str
    biases: tuple[str, ...]
    activation: str | None = None
    """The layers' own, unless it is given."""


@dataclass(frozen=True)
class Variant:
    prefix: str
    layer: str = "encoder.layer"
    projections: tuple[str, str, str] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    widen: str = "intermediate.dense"
    narrow: str = "output.dense"
    output_norm: str = "output.LayerNorm"
    classifier: tuple[str, str, str] = ("pooler.dense", "tanh", "classifier")
    """A linear layer on the first token, an activation, and the linear layer that gives the logits."""
    predictor: Predictor = Predictor(
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.decoder",
        ("cls.predictions.decoder.bias", "cls.predictions.bias"),
    )
    token_types: bool = True
    positions_after_pad: bool = False
    fixed_pad_id: int | None = None
    fixed_eps: float | None = None
    """These two are in transformers' code, whatever the configuration says."""
    relative_bias: str | None = None


_ROBERTA = Variant(
    "roberta",
    classifier=("classifier.dense", "tanh", "classifier.out_proj"),
    predictor=Predictor(
        "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", ("lm_head.decoder.bias", "lm_head.bias"), "gelu"
    ),
    positions_after_pad=True,
)

VARIANTS = {
    "bert": Variant("bert"),
    "distilbert": Variant(
        "distilbert",
        layer="transformer.layer",
        projections=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        widen="ffn.lin1",
        narrow="ffn.lin2",
        output_norm="output_layer_norm",
        classifier=("pre_classifier", "relu", "classifier"),
        predictor=Predictor("vocab_transform", "vocab_layer_norm", "vocab_projector", ("vocab_projector.bias",)),
        token_types=False,
        fixed_eps=1e-12,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": replace(
        _ROBERTA,
        prefix="mpnet",
        projections=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
        token_types=False,
        fixed_pad_id=1,
        relative_bias="encoder.relative_attention_bias",
    ),
}


class BertConfig(NetworkConfig):
    heads = (*CLASSIFIERS, "MaskedLM")

    hidden_size: Annotated[PositiveInt, named("hidden_size", "dim")] = 768
    num_hidden_layers: Annotated[NonNegativeInt, named("num_hidden_layers", "n_layers")] = 12
    num_attention_heads: Annotated[PositiveInt, named("num_attention_heads", "n_heads")] = 12
    hidden_act: Annotated[str, named("hidden_act", "activation")] = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    pad_token_id: NonNegativeInt | None = None
    tie_word_embeddings: bool = True
    is_decoder: bool = False
    add_cross_attention: bool = False

    @property
    def prefix(self) -> str:
        return VARIANTS[self.model_type].prefix

    def check(self) -> None:
        self.require(position_embedding_type="absolute", is_causal=False)
        # Of models that call themselves BERT and bring code of their own.
        self.require(feed_forward_type="original", alibi_starting_size=None)
        if self.is_decoder or self.add_cross_attention:
            raise InputError(f"the model is configured as a decoder; of {self.model_type}, only encoders are supported")
        check_activation(self.hidden_act)
        check_heads(self.num_attention_heads, self.hidden_size)


class Bert(Network[BertConfig]):
    config_class = BertConfig

    def __init__(self, builder: Builder, config: BertConfig, weights: Stored) -> None:
        super().__init__(builder, config, weights)
        self._variant, self._width = VARIANTS[config.model_type], config.hidden_size
        self._eps = self._variant.fixed_eps or config.layer_norm_eps
        self._pad_id = self._variant.fixed_pad_id or (1 if config.pad_token_id is None else config.pad_token_id)
        positions = len(weights.get("embeddings.position_embeddings.weight", None, self._width))
        self.longest = positions - (self._pad_id + 1 if self._variant.positions_after_pad else 0)
        if self.longest < 1:
            raise InputError(f"the model's {positions} positions leave none for a token")

    def encode(self, ids: str, *, pairs: bool, keys: str | None) -> str:
        x = self._embed(ids, pairs=pairs)
        bias = self._relative_bias()
        for number in range(self.config.num_hidden_layers):
            x = self._layer(f"{self._variant.layer}.{number}", x, bias, keys)
        return x

    def logits(self, head: str, x: str) -> str:
        if head == "SequenceClassification":
            first, activation, second = self._variant.classifier
            self.builder.origin = first
            pooled = self.dense(first, self.builder.add("pool", x, how="first"))
            return self.dense(second, self.builder.add(activation, pooled))
        if head == "MaskedLM":
            names = self._variant.predictor
            x = self.builder.add(ACTIVATIONS[names.activation or self.config.hidden_act], self.dense(names.dense, x))
            x = self.layer_norm(names.norm, x, self._eps)
            tied_to = _WORDS if self.config.tie_word_embeddings else None
            return self.vocabulary_logits(names.decoder, x, tied_to, names.biases)
        return self.dense("qa_outputs" if head == "QuestionAnswering" else "classifier", x)

    def _embed(self, ids: str, *, pairs: bool) -> str:
        builder = self.builder
        x = self.look_up(_WORDS, ids, self._width)
        if self._variant.token_types:
            x = builder.add("add", x, self.token_types("embeddings.token_type_embeddings", self._width, pairs=pairs))
        if self._variant.positions_after_pad:
            positions = builder.add("positions", ids, start=self._pad_id + 1, pad_id=self._pad_id)
        else:
            positions = builder.add("positions", start=0)
        x = builder.add("add", x, self.look_up("embeddings.position_embeddings", positions, self._width))
        return self.layer_norm("embeddings.LayerNorm", x, self._eps)

    def _relative_bias(self) -> Array | None:
        if (name := self._variant.relative_bias) is None:
            return None
        table = self.weights.get(f"{name}.weight", None, self.config.num_attention_heads)
        if len(table) < 32:
            raise InputError(f"the weight {name}.weight has {len(table)} buckets, but MPNet uses 32")
        return np.asarray(table[t5_buckets(32, 128)].T)

    def _layer(self, name: str, x: str, bias: Array | None, keys: str | None) -> str:
        builder, variant, heads = self.builder, self._variant, self.config.num_attention_heads
        q, k, v = (self.dense(f"{name}.{part}", x, self._width) for part in variant.projections)
        builder.origin = f"{name}.attention"
        y = blocks.attention(builder, q, k, v, heads=heads, scale=(self._width // heads) ** -0.5, bias=bias, keys=keys)
        y = self.dense(f"{name}.{variant.attention_output}", y, self._width)
        x = self.layer_norm(f"{name}.{variant.attention_norm}", builder.add("add", y, x), self._eps)
        y = builder.add(ACTIVATIONS[self.config.hidden_act], self.dense(f"{name}.{variant.widen}", x))
        y = self.dense(f"{name}.{variant.narrow}", y, self._width)
        return self.layer_norm(f"{name}.{variant.output_norm}", builder.add("add", y, x), self._eps)
