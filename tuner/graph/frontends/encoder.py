"""A Hugging Face encoder and its head, written straight over packed tokens."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ragtune.errors import InputError
from tuner.graph.builder import Builder
from tuner.graph.frontends.config import ACTIVATIONS, EncoderConfig
from tuner.graph.frontends.weights import Checkpoint
from tuner.graph.ir import TOKENS, TensorType

HIDDEN = "last_hidden_state"


def width_of(builder: Builder, value: str) -> int:
    return builder.tensor_type(value).sizes[-1]


def dense(
    builder: Builder, weights: Checkpoint, name: str, x: str, width: int | None = None, *, bias: bool = True
) -> str:
    builder.origin = name
    matrix = weights.get(f"{name}.weight", width, width_of(builder, x))
    y = builder.add("linear", x, builder.constant(matrix, f"{name}.weight"))
    if not bias:
        return y
    return builder.add("add", y, builder.constant(weights.get(f"{name}.bias", len(matrix)), f"{name}.bias"))


def relative_buckets(longest: int) -> NDArray[np.int64]:
    """MPNet's bucket for each query position less key position, from 1 - longest to longest - 1.

    Each direction has 16. Distances below 8 have one each, and the rest widen by √2 a bucket up to 128.
    """
    offset = np.arange(1 - longest, longest)
    distance = np.abs(offset)
    wide = 8 + np.searchsorted(64 * 2 ** np.arange(1, 8), distance**2, side="right")
    buckets: NDArray[np.int64] = np.where(distance < 8, distance, wide) + 16 * (offset < 0)
    return buckets


class Encoder:
    def __init__(self, builder: Builder, config: EncoderConfig, weights: Checkpoint) -> None:
        self._builder, self._config, self._family, self._weights = builder, config, config.family, weights
        self._width = config.hidden_size
        self._positions = weights.get("embeddings.position_embeddings.weight", None, self._width)
        self._pad_id = self._family.fixed_pad_id or (1 if config.pad_token_id is None else config.pad_token_id)
        self.longest = len(self._positions) - (self._pad_id + 1 if self._family.positions_after_pad else 0)
        if self.longest < 1:
            raise InputError(f"the model's {len(self._positions)} positions leave none for a token")

    def outputs(self, *, head: str) -> dict[str, str]:
        """The default comes first. A head for pretraining is left out, as `AutoModel` leaves it."""
        x = self._embed(pairs=head == "SequenceClassification")
        bias = self._relative_bias()
        for number in range(self._config.num_hidden_layers):
            x = self._layer(f"{self._family.layer}.{number}", x, bias)
        if head == "SequenceClassification":
            first, activation, second = self._family.classifier
            self._builder.origin = first
            pooled = self._dense(first, self._builder.add("pool", x, how="first"))
            return {"logits": self._dense(second, self._builder.add(activation, pooled)), HIDDEN: x}
        if head == "TokenClassification":
            return {HIDDEN: x, "logits": self._dense("classifier", x)}
        if head == "QuestionAnswering":
            both = self._dense("qa_outputs", x, 2)
            ends = [self._builder.add("slice", both, axis=-1, start=end, stop=end + 1) for end in (0, 1)]
            start, end = (self._builder.add("reshape", each, sizes=()) for each in ends)
            return {HIDDEN: x, "start_logits": start, "end_logits": end}
        return {HIDDEN: x}

    def _embed(self, *, pairs: bool) -> str:
        builder = self._builder
        builder.origin = "embeddings"
        ids = builder.input("input_ids", TensorType((TOKENS,), "int64"))
        x = self._look_up("word_embeddings", ids)
        if self._family.token_types:
            types = builder.input("token_type_ids", TensorType((TOKENS,), "int64"))
            # Zeros in place of a pair's token types would give wrong scores without a sign.
            if not pairs or len(self._weights.get("embeddings.token_type_embeddings.weight", None, None)) == 1:
                types = builder.add("zeros_unless_given", types)
            x = builder.add("add", x, self._look_up("token_type_embeddings", types))
        if self._family.positions_after_pad:
            positions = builder.add("positions", ids, start=self._pad_id + 1, pad_id=self._pad_id)
        else:
            positions = builder.add("positions", start=0)
        x = builder.add("add", x, self._look_up("position_embeddings", positions))
        return self._norm("embeddings.LayerNorm", x)

    def _relative_bias(self) -> tuple[str, ...]:
        if (name := self._family.relative_bias) is None:
            return ()
        table = self._weights.get(f"{name}.weight", None, self._config.num_attention_heads)
        if len(table) < 32:
            raise InputError(f"the weight {name}.weight has {len(table)} buckets, but MPNet uses 32")
        return (self._builder.constant(np.ascontiguousarray(table[relative_buckets(self.longest)].T), name),)

    def _layer(self, name: str, x: str, bias: tuple[str, ...]) -> str:
        builder, family, heads = self._builder, self._family, self._config.num_attention_heads
        projected = [self._dense(f"{name}.{part}", x, self._width) for part in family.projections]
        builder.origin = f"{name}.attention"
        y = builder.add("attention", *projected, *bias, heads=heads, scale=(self._width // heads) ** -0.5, causal=False)
        y = self._dense(f"{name}.{family.attention_output}", y, self._width)
        x = self._norm(f"{name}.{family.attention_norm}", builder.add("add", y, x))
        y = builder.add(ACTIVATIONS[self._config.hidden_act], self._dense(f"{name}.{family.widen}", x))
        y = self._dense(f"{name}.{family.narrow}", y, self._width)
        return self._norm(f"{name}.{family.output_norm}", builder.add("add", y, x))

    def _dense(self, name: str, x: str, width: int | None = None) -> str:
        return dense(self._builder, self._weights, name, x, width)

    def _look_up(self, table: str, ids: str) -> str:
        return self._builder.add("gather", self._weight(f"embeddings.{table}.weight", None, self._width), ids)

    def _norm(self, name: str, x: str) -> str:
        self._builder.origin = name
        weight, bias = (self._weight(f"{name}.{part}", self._width) for part in ("weight", "bias"))
        return self._builder.add(
            "layer_norm", x, weight, bias, eps=self._family.fixed_eps or self._config.layer_norm_eps
        )

    def _weight(self, name: str, *shape: int | None) -> str:
        return self._builder.constant(self._weights.get(name, *shape), name)
