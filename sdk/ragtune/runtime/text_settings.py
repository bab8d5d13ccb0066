"""What a model's manifest says about text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import ConfigDict, Field, PositiveInt, SerializerFunctionWrapHandler, model_serializer

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from ragtune.runtime.manifest import Frozen
from ragtune.runtime.text_arguments import checked_text

PROMPT_MASK, HIDDEN_KEYS = "prompt_mask", "hidden_keys"
"""Optional inputs. They are 1 on the tokens that pooling leaves out, and on those that no token attends to."""

Side = Literal["query", "document"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan", "maxsim", "meanmaxsim"]

_FORMAT_2_FIELDS = ("max_length", "lower_case", "prompt", "embedding", "score", "activation")


class _Setting(Frozen):
    # Given any bound on strings, pydantic decodes them, and so refuses a lone surrogate, which no tokenizer takes.
    model_config = ConfigDict(str_min_length=0)


class Slot(_Setting):
    """Where a chat template puts one of its messages."""

    role: Literal["system", "user", "query", "document"]
    strip: bool = False


class ChatTemplate(_Setting):
    """A chat template as it was rendered at import: fixed text around the messages."""

    plain: tuple[str | Slot, ...]
    prompted: tuple[str | Slot, ...] | None = None
    """With a prompt, which is the system's message. None if the template cannot take one."""

    def fill(self, messages: Mapping[str, str]) -> str:
        """`messages` are by role."""
        filled = []
        pieces = self.prompted if "system" in messages else self.plain
        for piece in pieces or ():
            if isinstance(piece, str):
                filled.append(piece)
            else:
                filled.append(messages[piece.role].strip() if piece.strip else messages[piece.role])
        return "".join(filled)


class QueryExpansion(_Setting):
    """ColBERT fills a query up to `length` with `token`."""

    token: str
    length: PositiveInt
    attend: bool = False
    """Whether those tokens are keys too."""


class TokenVectors(_Setting):
    """Which of a late-interaction model's tokens get a vector."""

    output: str
    markers: tuple[str, ...] = ()
    """Prompts whose first word is one token of the vocabulary, even if the tokenizer would split it."""
    expansion: QueryExpansion | None = None
    skiplist: tuple[str, ...] = ()
    skiplist_sides: tuple[str, ...] = ("document",)
    document_ids: tuple[int, ...] = ()
    """If there are any, a document keeps only these tokens."""


class Tagging(_Setting):
    output: str
    unknown_token: str | None = None


class Text(_Setting):
    """How text becomes tokens, and which outputs answer for it."""

    max_length: PositiveInt
    lower_case: bool = False
    prompt: str = ""
    """The default one."""
    embedding: str | None = None
    score: str | None = None
    activation: Literal["none", "sigmoid"] = "none"

    prompts: dict[str, str] = Field(default_factory=dict)
    include_prompt: bool = True
    """Whether a prompt's tokens are pooled."""
    chat: ChatTemplate | None = None
    query_length: PositiveInt | None = None
    document_length: PositiveInt | None = None
    similarity: Similarity = "cosine"
    sparse: str | None = None
    max_active_dims: PositiveInt | None = None
    tokens: TokenVectors | None = None
    tagging: Tagging | None = None
    labels: tuple[str, ...] = ()
    """Empty where they are transformers' own LABEL_0, LABEL_1 and so on."""
    problem: Literal["single_label", "multi_label", "regression", "ranking"] = "single_label"
    """With "ranking", the score does not come from one of transformers' classification heads."""

    @property
    def method(self) -> str:
        """The name of the model's own method for text."""
        if self.score:
            return "classify" if len(self.labels) > 1 else "score"
        if self.tagging:
            return "tag"
        return "embed_sparse" if self.sparse else "embed_tokens" if self.tokens else "embed"

    @property
    def main_output(self) -> str:
        """The output behind that method. A job times it, and judges quality by it."""
        per_token = self.tagging or self.tokens
        name = per_token.output if per_token else self.score or self.sparse or self.embedding
        assert name
        return name

    @property
    def gives_scores(self) -> bool:
        """Whether that output holds scores, and not vectors."""
        return bool(self.score or self.tagging)

    @property
    def logits_of_labels(self) -> str | None:
        """The output that classifies a text, if there is one."""
        return None if self.problem == "ranking" else self.score

    def prompt_for(self, prompt: str | None, name: str | None, side: Side | None = None) -> str:
        """The one that is given or named; else that of the side; else the default one."""
        if prompt is not None and name is not None:
            raise InputError("give prompt or prompt_name, not both")
        if prompt is not None:
            if not self.score:
                self.require_complete("the setting that says whether a prompt is pooled")
            return checked_text(prompt, "prompt")
        if name is None and side is None:
            return self.prompt
        self.require_complete("the named prompts")
        # As in sentence-transformers, a model that embeds has these two, if only as empty ones.
        prompts = ({} if self.score else {"query": "", "document": ""}) | self.prompts
        name = checked_text(side if name is None else name, "prompt_name")
        if name not in prompts:
            known = f"its prompts are {', '.join(map(repr, prompts))}" if prompts else "it has none"
            raise InputError(f"this model has no prompt named {name!r}: {known}")
        return prompts[name]

    def activate(self, logits: Array) -> Array:
        """What `score` returns for these logits: a number for each row, or a row for several labels."""
        scores = sigmoid(logits) if self.activation == "sigmoid" else logits
        return scores[:, 0] if scores.shape[1:] == (1,) else scores

    def label(self, number: int) -> str:
        return self.labels[number] if number < len(self.labels) else f"LABEL_{number}"

    @property
    def is_complete(self) -> bool:
        """False if release 0.1.0 imported the model: it kept no labels, named prompts or similarity.

        It wrote both `embedding` and `score`, one of them as null. Later imports give only the one that they use.
        """
        return not {"embedding", "score"} <= self.model_fields_set

    def require_complete(self, lacking: str) -> None:
        if not self.is_complete:
            raise InputError(f"this bundle is from release 0.1.0, which did not keep {lacking}: tune the model again")

    @property
    def format_needed(self) -> int:
        return 2 if self.to_json().keys() <= set(_FORMAT_2_FIELDS) else 3

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @model_serializer(mode="wrap")
    def _without_defaults(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """An older release refuses a field that it does not know."""
        kept = self.model_fields_set.intersection(_FORMAT_2_FIELDS)
        for name, field in type(self).model_fields.items():
            if getattr(self, name) != field.get_default(call_default_factory=True):
                kept.add(name)
        return {name: value for name, value in handler(self).items() if name in kept}


def sigmoid(logits: Array) -> Array:
    scores: Array = np.exp(-np.logaddexp(0, -logits))
    return scores
