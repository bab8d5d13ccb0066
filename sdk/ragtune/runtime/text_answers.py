"""From a model's outputs to answers: labels, entities, sparse vectors and similarities."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np

from ragtune.runtime.arrays import Array
from ragtune.runtime.text_settings import Similarity, Text, sigmoid

SparseVector = dict[int, float]
"""The weights that are not 0, by token id."""

_OUTSIDE = "O"


class Ranked(TypedDict):
    corpus_id: int
    score: float


class Label(TypedDict):
    label: str
    score: float


class Entity(TypedDict):
    entity_group: str
    score: float
    word: str
    start: int
    end: int


def best_first(scores: Array, count: int | None) -> list[int]:
    """Equal scores keep their order."""
    return [int(at) for at in np.argsort(-scores, kind="stable")[:count]]


def labels_of(text: Text, logits: Array, count: int | None) -> list[Label]:
    """For one text."""
    if text.problem == "regression":
        scores = logits
    elif text.problem == "multi_label" or len(logits) == 1:
        scores = sigmoid(logits)
    else:
        scores = _softmax(logits)
    return [{"label": text.label(at), "score": float(scores[at])} for at in best_first(scores, count)]


def entities_of(
    text: Text, logits: Array, source: str, encoding: Any, joined: Callable[[list[str]], str]
) -> list[Entity]:
    """Neighbouring tokens of one type are one entity, until a `B-` label begins another."""
    scores, spans, pieces = _softmax(logits), encoding.offsets, encoding.tokens
    groups: list[list[int]] = []
    labels, last_type = [text.label(int(number)) for number in scores.argmax(-1)], None
    for at in np.flatnonzero(np.equal(encoding.special_tokens_mask, 0)).tolist():
        own_type = labels[at][2:] if labels[at].startswith(("B-", "I-")) else labels[at]
        if own_type == last_type and not labels[at].startswith("B-"):
            groups[-1].append(at)
        else:
            groups.append([at])
        last_type = own_type
    unknown = text.tagging and text.tagging.unknown_token
    entities: list[Entity] = []
    for group in groups:
        if (name := labels[group[0]].split("-", 1)[-1]) != _OUTSIDE:
            word = joined([source[slice(*spans[at])] if pieces[at] == unknown else pieces[at] for at in group])
            score, start, end = float(scores[group].max(-1).mean()), spans[group[0]][0], spans[group[-1]][1]
            entities.append({"entity_group": name, "score": score, "word": word, "start": start, "end": end})
    return entities


def keep_largest(vectors: Array, count: int | None) -> Array:
    """In each row, all but the `count` largest weights become 0."""
    if count is not None and count < vectors.shape[1]:
        np.put_along_axis(vectors, np.argpartition(-vectors, count, axis=1)[:, count:], 0, axis=1)
    return vectors


def sparse_vector(weights: Array) -> SparseVector:
    ids = np.flatnonzero(weights)
    return dict(zip(ids.tolist(), weights[ids].tolist(), strict=True))


def normalized(vectors: Array, eps: float = 1e-12) -> Array:
    """No vector is divided by less than `eps`, which is PyTorch's by default. So one of zeros stays as it is."""
    result: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), eps)
    return result


def similarities(kind: Similarity, query: Array, documents: Any) -> Array:
    """`documents` has a vector for each, or for MaxSim, a matrix of its tokens' vectors."""
    if kind in ("maxsim", "meanmaxsim"):
        sums = [(query @ tokens.T).max(1).sum() if len(tokens) else 0 for tokens in documents]
        return np.array(sums, np.float32) / (max(len(query), 1) if kind == "meanmaxsim" else 1)
    if kind in ("euclidean", "manhattan"):
        return np.asarray(-np.linalg.norm(documents - query, 2 if kind == "euclidean" else 1, axis=1))
    return np.asarray(normalized(documents) @ normalized(query) if kind == "cosine" else documents @ query)


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    result: Array = weights / weights.sum(-1, keepdims=True)
    return result
