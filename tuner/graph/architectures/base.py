"""What the families have in common: reading layers from a checkpoint, and the outputs of each head."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from tuner.graph import blocks
from tuner.graph.architectures.config import NetworkConfig
from tuner.graph.builder import Builder
from tuner.graph.ir import TOKENS, Node, TensorType

HIDDEN = "last_hidden_state"
IDS = TensorType((TOKENS,), "int64")
VOCABULARY_LOGITS = "vocabulary_logits"
"""The name of the value that holds a masked language model's logits, whether or not they are an output."""

# Heads that may be left out, tables that are computed or not used, and a tied table's second name.
_UNUSED = re.compile(
    r"(pooler|cls|head|decoder|lm_head|classifier|pre_classifier|score|linear|qa_outputs|vocab_\w+|\w+_predictions)\..*"
    r"|.*\.(position_ids|token_type_ids|\w*inv_freq|position_embeddings\.weight|embed_tokens\.weight)"
)

Config = TypeVar("Config", bound=NetworkConfig)


class Weights(Protocol):
    def has(self, name: str) -> bool: ...

    def get(self, name: str, *shape: int | None) -> Array:
        """None in `shape` stands for any size. A matrix may be in 16 bits."""


class Stored(Weights, Protocol):
    def unread(self) -> list[str]:
        """The names that `get` has not been asked for."""


def width_of(builder: Builder, value: str) -> int:
    return builder.tensor_type(value).sizes[-1]


def dense(builder: Builder, weights: Weights, name: str, x: str, width: int | None = None, *, bias: bool = True) -> str:
    builder.origin = name
    matrix = weights.get(f"{name}.weight", width, width_of(builder, x))
    y = builder.add("linear", x, builder.constant(matrix, f"{name}.weight"))
    if not bias:
        return y
    return builder.add("add", y, builder.constant(weights.get(f"{name}.bias", len(matrix)), f"{name}.bias"))


class Network(ABC, Generic[Config]):
    """A family. It writes its nodes into `builder` when it is asked for its outputs."""

    config_class: type[NetworkConfig]
    longest: int
    """The most tokens of a text."""

    def __init__(self, builder: Builder, config: Config, weights: Stored) -> None:
        self.builder, self.config, self.weights = builder, config, weights

    def outputs(self, *, head: str, keys: str | None = None) -> dict[str, str]:
        """The default comes first. `keys` names an input that hides tokens from attention: see `blocks.attention`."""
        if head and head not in self.config.heads:
            raise InputError(f"a {self.config.model_type} model with a head for {head} is not supported")
        self.builder.origin = "embeddings"
        x = self.encode(self.builder.input("input_ids", IDS), pairs=head == "SequenceClassification", keys=keys)
        if self.config.auto_map and (left := [name for name in self.weights.unread() if not _UNUSED.fullmatch(name)]):
            raise InputError(
                f"the model has the weight {left[0]}, which no {self.config.model_type} model has. It needs code "
                "of its own (config.json has auto_map), which ragtune never runs; export it to ONNX"
            )
        if not head:
            return {HIDDEN: x}
        logits = self.logits(head, x)
        if head == "SequenceClassification":
            return {"logits": logits, HIDDEN: x}
        if head == "QuestionAnswering":
            if (width := width_of(self.builder, logits)) != 2:
                raise InputError(f"a head for question answering gives a start and an end, but this has {width} labels")
            ends = [self.builder.add("slice", logits, axis=-1, start=end, stop=end + 1) for end in (0, 1)]
            start, end = (self.builder.add("reshape", each, sizes=()) for each in ends)
            return {HIDDEN: x, "start_logits": start, "end_logits": end}
        return {HIDDEN: x, "logits": logits}

    @abstractmethod
    def encode(self, ids: str, *, pairs: bool, keys: str | None) -> str:
        """The last hidden state. With `pairs`, each sequence may be two texts."""

    def logits(self, head: str, x: str) -> str:
        """Of one of `config.heads`, from the last hidden state."""
        raise NotImplementedError

    def token_logits(self, x: str, ids: Sequence[int]) -> str:
        """A causal language model's logits for these tokens alone, from rows of the last hidden state."""
        raise InputError(f"a {self.config.model_type} model is no causal language model, so it predicts no next token")

    def width_of(self, value: str) -> int:
        return width_of(self.builder, value)

    def limited(self, x: str) -> str:
        """The same value, in a model that refuses a sequence of more than `longest` tokens."""
        return self.builder.add("limit_length", x, longest=self.longest)

    def split(self, x: str, count: int) -> list[str]:
        """The equal parts of a fused layer's result."""
        part, rest = divmod(self.width_of(x), count)
        if rest:
            raise InputError(f"{self.builder.origin} has {self.width_of(x)} rows, which are not {count} equal parts")
        return [self.builder.add("slice", x, axis=-1, start=at * part, stop=(at + 1) * part) for at in range(count)]

    def dense(self, name: str, x: str, width: int | None = None, *, bias: bool = True) -> str:
        return dense(self.builder, self.weights, name, x, width, bias=bias)

    def look_up(self, name: str, ids: str, width: int) -> str:
        table = self.builder.constant(self.weights.get(f"{name}.weight", None, width), f"{name}.weight")
        return self.builder.add("gather", table, ids)

    def token_types(self, name: str, width: int, *, pairs: bool) -> str:
        """Adds the input `token_type_ids`, and gives its embeddings."""
        types = self.builder.input("token_type_ids", IDS)
        # Zeros in place of a pair's token types would give wrong scores without a sign.
        if not pairs or len(self.weights.get(f"{name}.weight", None, None)) == 1:
            types = self.builder.add("zeros_unless_given", types)
        return self.look_up(name, types, width)

    def layer_norm(self, name: str, x: str, eps: float, *, bias: bool = True) -> str:
        self.builder.origin = name
        weight = self.weights.get(f"{name}.weight", self.width_of(x))
        shift = self.weights.get(f"{name}.bias", len(weight)) if bias else None
        return blocks.layer_norm(self.builder, x, weight, shift, eps)

    def rms_norm(self, name: str, x: str, eps: float, *, heads: int = 1) -> str:
        self.builder.origin = name
        weight = self.weights.get(f"{name}.weight", self.width_of(x) // heads)
        return blocks.rms_norm(self.builder, x, weight, eps, heads)

    def vocabulary_logits(self, name: str, x: str, tied_to: str | None, biases: Sequence[str]) -> str:
        """A masked language model's last product. A checkpoint may have a shared tensor under any of its names."""
        self.builder.origin = name
        source = tied_to if tied_to and not self.weights.has(f"{name}.weight") else name
        matrix = self.weights.get(f"{source}.weight", None, width_of(self.builder, x))
        op, operands = "linear", (x, self.builder.constant(matrix, f"{name}.weight"))
        if biases:
            bias = self.weights.get(next(filter(self.weights.has, biases), biases[0]), len(matrix))
            op, operands = "add", (self.builder.add(op, *operands), self.builder.constant(bias, f"{name}.bias"))
        return self.builder.put(Node(VOCABULARY_LOGITS, op, operands, {}, name))
