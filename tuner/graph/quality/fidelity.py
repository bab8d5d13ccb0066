"""How close a model's outputs are to float32's."""

from __future__ import annotations

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ragtune.runtime.arrays import Array
from ragtune.runtime.manifest import Frozen
from ragtune.runtime.text_answers import normalized
from ragtune.runtime.text_settings import Text

_TOP = 10
_TINY = 1e-300


class Fidelity(Frozen):
    metric: Literal["cosine", "correlation"]
    measured: Annotated[float, Field(ge=-1, le=1)]
    top10_overlap: Annotated[float, Field(ge=0, le=1)] | None
    """The share of float32's ten best that are still among the ten best. None for outputs by token."""
    held_out: Annotated[int, Field(ge=0, le=2**31)]
    """The number of texts."""


def metric_of(text: Text) -> Literal["cosine", "correlation"]:
    return "correlation" if text.gives_scores else "cosine"


def losses(text: Text, found: Array, wanted: Array) -> Array:
    """One for each row. Their mean is 1 less the quality.

    Scores must correlate both as logits and as `score` returns them.
    """
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    if not np.isfinite(found).all():
        return np.full(len(found), 2.0)
    if not text.gives_scores:
        return np.asarray(_half_squares(normalized(found, _TINY), normalized(wanted, _TINY)).sum(1))
    pairs = (found, wanted), (text.activate(found), text.activate(wanted))
    return np.asarray(max((_half_squares(*map(_standard, pair)).mean(1) for pair in pairs), key=np.mean))


def damage(text: Text, found: Array, wanted: Array) -> float:
    """The mean loss of `wanted`'s first rows, as far as so few can tell it: they have no correlation of their own."""
    if not text.gives_scores:
        return float(losses(text, found, wanted[: len(found)]).mean())
    error = _half_squares(found.astype(np.float64), wanted[: len(found)]).mean()
    return float(np.nan_to_num(error / (wanted.var(dtype=np.float64) + _TINY), nan=2.0).clip(max=2.0))


def judge(text: Text, found: Array, wanted: Array, sequences: int) -> Fidelity:
    has_ranks = len(wanted) == sequences > _TOP + 1 and np.isfinite(found).all()
    return Fidelity(
        metric=metric_of(text),
        measured=max(1 - float(losses(text, found, wanted).mean()), -1.0),
        top10_overlap=_overlap(*(_rankings(text, each) for each in (found, wanted))) if has_ranks else None,
        held_out=sequences,
    )


def _rankings(text: Text, outputs: Array) -> Array:
    """Rows of scores. Each vector ranks all the others, and each label ranks all the texts."""
    rows = outputs.reshape(len(outputs), -1).astype(np.float64)
    if text.gives_scores:
        return rows.T
    rows = rows if text.similarity == "dot" else normalized(rows, _TINY)
    scores: Array = rows @ rows.T
    np.fill_diagonal(scores, -np.inf)
    return scores


def _overlap(found: Array, wanted: Array) -> float:
    first, second = (np.argsort(-scores, axis=1, kind="stable")[:, :_TOP] for scores in (found, wanted))
    return float((first[:, :, None] == second[:, None, :]).any(2).mean())


def _standard(values: Array) -> Array:
    scaled: Array = (values - values.mean()) / max(values.std(), _TINY)
    return scaled


def _half_squares(one: Array, other: Array) -> Array:
    squares: Array = np.square(one - other).reshape(len(one), -1) / 2
    return squares
