"""What the server can do with texts, whatever the form of the request."""

from __future__ import annotations

import asyncio
import functools
import reprlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np

from ragtune.errors import InputError
from ragtune.host.batcher import Batcher
from ragtune.host.limits import Limits, Refusal
from ragtune.runtime import text_answers as answers
from ragtune.runtime.arrays import Array
from ragtune.runtime.model import Model
from ragtune.runtime.text import TextCodec, Tokens, packed
from ragtune.runtime.text_answers import Label
from ragtune.runtime.text_arguments import Entry, check_count, checked_text, checked_texts
from ragtune.runtime.text_settings import Side, Text, sigmoid

Activation = Literal["none", "sigmoid", "softmax"]

_PROBLEMS = {"none": "regression", "sigmoid": "multi_label", "softmax": "single_label"}
_QUICK_CHARACTERS = 4096
"""About a millisecond of tokenising. More goes to a thread, so that the event loop keeps answering."""
_TOKENISERS = ThreadPoolExecutor(2, "tokeniser")
"""Few, since the tokenizer takes some 200 bytes for each character of a text, however little of it is kept."""


def text_of(model: Model) -> Text:
    """Refuses a model that cannot be served."""
    text = model.manifest.text
    if text is None:
        raise InputError("this model came with no tokenizer, so it takes no text: tune it from a folder that has one")
    if not (text.score or text.embedding) or text.tokens or text.sparse or text.tagging:
        raise InputError(
            f"the server embeds, reranks and classifies, and this model is for {text.method}(): call it from Python"
        )
    return text


class Tasks:
    """For one model. A request keeps the one that it began with, whatever is swapped in meanwhile."""

    def __init__(self, model: Model, batcher: Batcher, limits: Limits) -> None:
        self.model, self.text = model, text_of(model)
        self._batcher, self._limits = batcher, limits
        # It loads the tokenizer now, and not in the first request.
        self._codec = model.codec

    def texts(self, given: Any, name: str) -> list[Entry]:
        """A field that holds one text, or a list of them."""
        if isinstance(given, str):
            return [(checked_text(given, name),)]
        self.count(given, name)
        if isinstance(given[0], int) or (isinstance(given[0], list) and given[0] and isinstance(given[0][0], int)):
            raise InputError(f"{name} must be text: token ids may be another tokenizer's, so they are not taken")
        return checked_texts(given, name)

    def count(self, given: Any, name: str) -> None:
        if not isinstance(given, list) or not given:
            raise InputError(f"{name} must be a list of at least one text, not {reprlib.repr(given)}")
        if len(given) > self._limits.inputs:
            raise Refusal(413, f"{name} has {len(given):,} items, and the limit is {self._limits.inputs:,}")

    async def embed(
        self,
        entries: list[Entry],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool = True,
        truncate: bool = True,
        side: Side | None = None,
    ) -> tuple[Array, int]:
        """A vector for each, and the count of their tokens."""
        if not self.text.embedding:
            raise InputError("this model gives scores and no embeddings: use /rerank or /predict")
        check_count("dimensions", dimensions, self.model.steps.width_of(self.text.embedding))
        prompt = self.text.prompt_for(None, prompt_name, side)
        tokens = await self._tokens(entries, lambda codec: codec.encode(entries, prompt, side), truncate)
        vectors = (await self._rows(self.text.embedding, tokens))[:, :dimensions]
        return answers.normalized(vectors) if normalize else vectors, len(tokens["input_ids"])

    async def rank(
        self, query: str, documents: list[Entry], *, raw: bool = False, truncate: bool = True
    ) -> tuple[Array, int]:
        """A score for each document, and the count of tokens. A cross-encoder's is from 0 to 1, unless it is `raw`."""
        text = self.text
        if not text.score:
            text.require_complete("the prompts and the similarity that ranking needs")
            asked, few = await self.embed([(query,)], normalize=False, truncate=truncate, side="query")
            found, many = await self.embed(documents, normalize=False, truncate=truncate, side="document")
            return answers.similarities(text.similarity, asked[0], found), few + many
        if (labels := self.model.steps.width_of(text.score)) != 1:
            raise InputError(f"ranking needs one score for a pair, and this model has {labels} labels: use /predict")
        pairs: list[Entry] = [(query, document) for (document,) in documents]
        tokens = await self._tokens(pairs, lambda codec: codec.encode(pairs, text.prompt), truncate)
        logits = (await self._rows(text.score, tokens))[:, 0]
        return logits if raw else sigmoid(logits), len(tokens["input_ids"])

    async def classify(
        self,
        entries: list[Entry],
        *,
        activation: Activation | None = None,
        top_k: int | None = None,
        truncate: bool = True,
    ) -> list[list[Label]]:
        """The labels of each, best first."""
        text = self.text
        if not text.logits_of_labels:
            raise InputError(f"this model has no labels: use {'/rerank' if text.score else '/embed or /rerank'}")
        text.require_complete("the labels that classifying needs")
        tokens = await self._tokens(entries, lambda codec: packed(codec.plain(entries)), truncate)
        logits = await self._rows(text.logits_of_labels, tokens)
        if activation:
            text = text.model_copy(update={"problem": _PROBLEMS[activation]})
        return [answers.labels_of(text, row, top_k) for row in logits]

    async def _tokens(self, entries: list[Entry], encode: Callable[[TextCodec], Tokens], truncate: bool) -> Tokens:
        def tokenise() -> Tokens:
            tokens = encode(self._codec)
            if not truncate:
                self._refuse_cut(tokens, encode(self._longer_codec))
            return tokens

        # A query counts once for each of its documents, as it is tokenised.
        characters = sum(len(text) for entry in entries for text in entry)
        if characters > (limit := 2 * self._limits.body_bytes):
            raise Refusal(413, f"the pairs have {characters:,} characters in all, and the limit is {limit:,}")
        if characters <= _QUICK_CHARACTERS:
            return tokenise()
        return await asyncio.wrap_future(_TOKENISERS.submit(tokenise))

    @functools.cached_property
    def _longer_codec(self) -> TextCodec:
        """It keeps one token more, which shows what the model's own has cut."""
        lengths = {name: getattr(self.text, name) for name in ("max_length", "query_length", "document_length")}
        return self._codec.changed(**{name: length + 1 for name, length in lengths.items() if length})

    @staticmethod
    def _refuse_cut(kept: Tokens, longer: Tokens) -> None:
        lengths = np.diff(kept["offsets"])
        if len(cut := np.flatnonzero(np.diff(longer["offsets"]) > lengths)):
            raise Refusal(
                413, f"input {cut[0]} is longer than the model's {lengths[cut[0]]} tokens, and truncate is false"
            )

    async def _rows(self, output: str, tokens: Tokens) -> Array:
        rows = await self._batcher.rows(self.model, output, tokens)
        if not np.isfinite(rows).all():
            raise Refusal(500, "the model's result for this request is not finite")
        return rows
