"""The one definition of attention, which the built-in operators and the operator of graphs share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

Reach = tuple[int | None, int | None]
"""How many keys a query sees before its own, and after it. None is all of them."""


class AttentionTerms(NamedTuple):
    result: str
    log_total: str
    """The logarithm of the softmax's denominator."""


def key_head(head: str, heads: int, kv_heads: int) -> str:
    """The subscript of the keys and values that a query head uses."""
    return head if kv_heads == heads else f"{head} // {heads // kv_heads}"


def attend(
    define: Callable[[str, str], str],
    *,
    product: str,
    value: str,
    position: str,
    scale: float,
    reach: Reach = (None, None),
    softcap: float | None = None,
    biases: Sequence[str] = (),
) -> AttentionTerms:
    """Attention over the keys `j`, from the terms for a query times a key, for a value, and for the query's place.

    `define(name, term)` makes a tensor with an element for each head, query and key, and returns the read of it.
    The reach is a condition of the reductions and no part of the score, so that blocks outside it are skipped.
    """
    before, after = reach
    limits = []
    if after is not None:
        limits.append(f"j < {position} + {after + 1}" if after else f"j <= {position}")
    if before is not None:
        limits.append(f"j > {position} - {before + 1}")
    mask = f", {' and '.join(limits)}" if limits else ""
    scaled = f"tanh({product} * {scale / softcap!r}) * {softcap!r}" if softcap else f"{product} * {scale!r}"
    score = define("s", " + ".join([scaled, *biases]))
    weight = define("p", f"softmax(j, {score}{mask})")
    return AttentionTerms(f"sum(j, {weight} * {value}{mask})", f"logsumexp(j, {score}{mask})")
