"""A model's methods that take text. Each gives what the library that the model came from would give."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime import text_answers as answers
from ragtune.runtime.arrays import Array
from ragtune.runtime.text import TextCodec, Tokens, packed
from ragtune.runtime.text_answers import Entity, Label, Ranked, SparseVector
from ragtune.runtime.text_arguments import (
    Entry,
    check_count,
    check_flag,
    checked_pairs,
    checked_text,
    checked_texts,
    checked_texts_or_pairs,
)
from ragtune.runtime.text_settings import PROMPT_MASK, Side, Text, TokenVectors

TEXTS_AT_ONCE = 1024
"""The tokenizer's own records of a text are far larger than its embedding."""
_SPARSE_TEXTS_AT_ONCE = 128
"""Until it is made sparse, each has a weight for every token of the vocabulary."""
_NEEDS = {
    "embed": "pools its tokens into one vector",
    "score": "has a classification head",
    "rank": "embeds texts or scores pairs",
    "classify": "has a head for sequence classification",
    "tag": "has a head for token classification",
    "embed_sparse": "was saved by sentence-transformers' SparseEncoder",
    "embed_tokens": "was saved by ColBERT, PyLate or sentence-transformers' MultiVectorEncoder",
}


class TextMethods(ABC):
    """The part of `Model` that takes text. What is too long for the model is truncated."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __init__(self, text: Text | None, tokenizer: bytes | None) -> None:
        self._text, self._tokenizer = text, tokenizer

    @abstractmethod
    def _compute(self, arguments: Mapping[str, Any], output: str) -> Array: ...

    def embed(
        self,
        texts: str | Sequence[str],
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> Array:
        """One vector for each text, as sentence-transformers' `encode` gives them. One string gives one vector.

        Vectors are cut to their first `dimensions`, and then, with `normalize`, scaled to a length of 1.
        """
        text = self._text
        if not text or not text.embedding:
            raise self._cannot("embed")
        check_flag("normalize", normalize)
        entries, prompt = _one_or_many(texts), text.prompt_for(prompt, prompt_name)
        if dimensions is not None:
            no_vectors = self._compute(self.arguments_for(packed([])), text.embedding)
            check_count("dimensions", dimensions, no_vectors.shape[1])
        vectors = np.concatenate([part[:, :dimensions] for part in self._rows(text.embedding, entries, prompt)])
        if normalize:
            vectors = answers.normalized(vectors)
        return vectors[0] if isinstance(texts, str) else vectors

    def score(self, pairs: Sequence[Sequence[str]], prompt: str | None = None, prompt_name: str | None = None) -> Array:
        """One score for each pair of texts, or a row for several labels, as a `CrossEncoder`'s `predict` gives them."""
        text = self._text
        if not text or not text.score:
            raise self._cannot("score")
        parts = self._rows(text.score, checked_pairs(pairs), text.prompt_for(prompt, prompt_name))
        return text.activate(np.concatenate(list(parts)))

    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> list[Ranked]:
        """The documents' places in the list, with their scores, best first. A prompt is for the query.

        A cross-encoder scores each pair. Any other model embeds both sides, and compares them by its own similarity.
        """
        text = self._text
        if not text:
            raise self._cannot("rank")
        check_count("top_k", top_k)
        query, entries = checked_text(query, "query"), checked_texts(documents, "documents")
        if text.score:
            scores = self.score([(query, document) for (document,) in entries], prompt, prompt_name)
            if scores.ndim > 1:
                raise InputError(f"rank needs one score for a pair, and this model has {scores.shape[1]} labels")
        else:
            text.require_complete("the prompts and the similarity that rank needs")
            asked = next(self._vectors(text, [(query,)], text.prompt_for(prompt, prompt_name, "query"), "query"))[0]
            parts = self._vectors(text, entries, text.prompt_for(None, None, "document"), "document")
            scores = np.concatenate([answers.similarities(text.similarity, asked, part) for part in parts])
        return [{"corpus_id": at, "score": float(scores[at])} for at in answers.best_first(scores, top_k)]

    @overload
    def classify(self, texts: str | Sequence[Any]) -> list[Label]: ...
    @overload
    def classify(self, texts: str | Sequence[Any], top_k: int | None) -> list[Any]: ...
    def classify(self, texts: str | Sequence[Any], top_k: int | None = 1) -> list[Any]:
        """The best label of each text or pair, as transformers' text-classification pipeline gives it.

        With another `top_k`, each gets a list of that many labels, or with None, of all.
        """
        text = self._text
        if not text or not text.logits_of_labels:
            raise self._cannot("classify")
        text.require_complete("the labels that classify needs")
        check_count("top_k", top_k)
        found = []
        for part in _parts(checked_texts_or_pairs([texts] if isinstance(texts, str) else texts)):
            logits = self._compute(self.arguments_for(packed(self.codec.plain(part))), text.logits_of_labels)
            found += [answers.labels_of(text, row, top_k) for row in logits]
        if isinstance(texts, str):
            return found[0]
        return [labels[0] for labels in found] if top_k == 1 else found

    @overload
    def tag(self, texts: str) -> list[Entity]: ...  # type: ignore[overload-overlap]
    @overload
    def tag(self, texts: Sequence[str]) -> list[list[Entity]]: ...
    def tag(self, texts: str | Sequence[str]) -> Any:
        """Each text's entities, as transformers' token-classification pipeline groups them with the strategy "simple".

        `start` and `end` count characters. One string gives one list.
        """
        text = self._text
        if text and text.embedding and "logits" in self.outputs:
            text.require_complete("the labels that tag needs")
        if not text or not text.tagging:
            raise self._cannot("tag")
        found = []
        for part in _parts(_one_or_many(texts)):
            encodings = self.codec.plain(part, with_offsets=True)
            tokens = packed(encodings)
            logits = _by_sequence(self._compute(self.arguments_for(tokens), text.tagging.output), tokens)
            for own, (source,), encoding in zip(logits, part, encodings, strict=True):
                found.append(answers.entities_of(text, own, source, encoding, self.codec.joined))
        return found[0] if isinstance(texts, str) else found

    @overload
    def embed_sparse(  # type: ignore[overload-overlap]
        self, texts: str, prompt: str | None = None, prompt_name: str | None = None
    ) -> SparseVector: ...
    @overload
    def embed_sparse(
        self, texts: Sequence[str], prompt: str | None = None, prompt_name: str | None = None
    ) -> list[SparseVector]: ...
    def embed_sparse(
        self, texts: str | Sequence[str], prompt: str | None = None, prompt_name: str | None = None
    ) -> Any:
        """SPLADE's weights for each text, as a dict from token id to weight. One string gives one dict."""
        text = self._text
        if not text or not text.sparse:
            raise self._cannot("embed_sparse")
        parts = self._vectors(text, _one_or_many(texts), text.prompt_for(prompt, prompt_name), None)
        found = [answers.sparse_vector(weights) for part in parts for weights in part]
        return found[0] if isinstance(texts, str) else found

    @overload
    def embed_tokens(self, texts: str, is_query: bool = False) -> Array: ...  # type: ignore[overload-overlap]
    @overload
    def embed_tokens(self, texts: Sequence[str], is_query: bool = False) -> list[Array]: ...
    def embed_tokens(self, texts: str | Sequence[str], is_query: bool = False) -> Any:
        """ColBERT's vectors for each document, or query: an array with a row for each token that the model keeps.

        One string gives one array.
        """
        text = self._text
        if not text or not text.tokens:
            raise self._cannot("embed_tokens")
        check_flag("is_query", is_query)
        side: Side = "query" if is_query else "document"
        parts = self._vectors(text, _one_or_many(texts), text.prompt_for(None, None, side), side)
        found = [vectors for part in parts for vectors in part]
        return found[0] if isinstance(texts, str) else found

    @functools.cached_property
    def codec(self) -> TextCodec:
        if self._text is None or self._tokenizer is None:
            raise InputError("this bundle has no tokenizer: call it with input_ids and offsets")
        return TextCodec(self._text, self._tokenizer)

    def _vectors(self, text: Text, entries: list[Entry], prompt: str, side: Side | None) -> Iterator[Any]:
        """What the model compares texts by, for a part of the entries at a time."""
        if text.tokens:
            for part in _parts(entries):
                yield self._token_vectors(text.tokens, self.codec.encode(part, prompt, side), side)
        elif text.sparse:
            for weights in self._rows(text.sparse, entries, prompt, side, _SPARSE_TEXTS_AT_ONCE):
                yield answers.keep_largest(weights, text.max_active_dims)
        elif text.embedding:
            yield from self._rows(text.embedding, entries, prompt, side)
        else:
            raise self._cannot("rank")

    def _token_vectors(self, settings: TokenVectors, tokens: Tokens, side: Side | None) -> list[Array]:
        ids = tokens["input_ids"]
        kept = ~np.isin(ids, self.codec.ids_of(settings.skiplist if side in settings.skiplist_sides else ()))
        if side == "document" and settings.document_ids:
            kept &= np.isin(ids, settings.document_ids)
        vectors = _by_sequence(self._compute(self.arguments_for(tokens), settings.output), tokens)
        return [rows[own] for rows, own in zip(vectors, _by_sequence(kept, tokens), strict=True)]

    def _rows(
        self, output: str, entries: list[Entry], prompt: str, side: Side | None = None, at_once: int = TEXTS_AT_ONCE
    ) -> Iterator[Array]:
        for part in _parts(entries, at_once):
            yield self._compute(self.arguments_for(self.codec.encode(part, prompt, side)), output)

    def arguments_for(self, tokens: Tokens) -> Tokens:
        """Of what the `codec` gives, the arguments that this model takes."""
        if PROMPT_MASK in tokens and PROMPT_MASK not in self.inputs:
            raise InputError(
                "this model leaves prompts out of its pooling (include_prompt: false), which its ONNX export cannot: "
                "to use a prompt, tune it from safetensors"
            )
        return {name: values for name, values in tokens.items() if name in (*self.inputs, "offsets")}

    def _cannot(self, method: str) -> InputError:
        own = f"; for text, it has {self._text.method}()" if self._text else ""
        return InputError(
            f"{method} needs a model that came with a tokenizer and {_NEEDS[method]}. "
            f"This one takes {', '.join(self.inputs)} and gives {', '.join(self.outputs)}{own}"
        )


def _one_or_many(texts: Any) -> list[Entry]:
    return [(checked_text(texts, "the text"),)] if isinstance(texts, str) else checked_texts(texts)


def _parts(entries: list[Entry], at_once: int = TEXTS_AT_ONCE) -> list[list[Entry]]:
    """No entries are one empty part, whose result has the right width."""
    return [entries[at : at + at_once] for at in range(0, len(entries) or 1, at_once)]


def _by_sequence(rows: Array, tokens: Tokens) -> list[Array]:
    return np.split(rows, tokens["offsets"][1:])[:-1]
