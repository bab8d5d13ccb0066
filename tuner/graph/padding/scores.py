"""Attention, followed from the product of queries and keys to the product with values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ragtune.runtime.arrays import Array
from tuner.graph.padding.batches import PaddedBatch
from tuner.graph.padding.distances import by_distance
from tuner.graph.padding.layout import BATCH, KEYS, SEQUENCE, Factor, PaddedLayout, is_fixed, outline
from tuner.graph.padding.lifting import broadcast, common_layout, one_number
from tuner.graph.padding.packer import GraphPacker
from tuner.graph.padding.rows import RowBuilder
from tuner.graph.padding.values import (
    HIDDEN,
    MIXES,
    NOT_FOR_SCORES,
    ByDistance,
    Known,
    Packed,
    PaddedValue,
    Probabilities,
    Scores,
    Unpackable,
)

_CHANGES_WEIGHTS = "it changes attention's weights after their softmax"
_LOWEST_BIAS = -1e9

Square = Callable[[PaddedBatch], Array]
"""Gives [batch, query, key, head], with size 1 on an axis where nothing differs."""


def multiply(packer: GraphPacker, first: Packed, second: Packed, kept: int) -> Scores:
    """Both have the result's `kept` axes, and then those that are summed."""
    second = replace(second, layout=second.layout.renamed({SEQUENCE: KEYS}))
    layout = common_layout(packer, [first, second])
    depths = {tuple(map(outline, each.layout.axes[kept:])) for each in (first, second)}
    if len(depths) > 1 or not all(map(is_fixed, layout.axes[kept:])):
        raise Unpackable(MIXES)
    if (SEQUENCE,) not in layout.axes or (KEYS,) not in layout.axes:
        raise Unpackable("it multiplies tokens with those of other sequences")
    names, scale = [], 1.0
    for each, other in ((first, KEYS), (second, SEQUENCE)):
        name = packer.row(broadcast(packer, each, layout.with_axis(layout.axes.index((other,)), ())))
        # Exporters scale the queries and keys, where the kernel scales their product for nothing.
        while (node := packer.out.nodes.get(name)) and node.op in ("multiply", "divide"):
            factor = packer.out.parameters.get(node.inputs[1])
            if factor is None or factor.ndim or not factor:
                break
            name, scale = node.inputs[0], scale * float(factor) ** (1 if node.op == "multiply" else -1)
        names.append(name)
    return Scores(PaddedLayout.dense(layout.axes[:kept]), names[0], names[1], scale)


def _per_pair(packer: GraphPacker, scores: Scores | Probabilities, value: PaddedValue) -> Square:
    if not isinstance(value, Known) or packer.rank(value) > scores.layout.rank or not scores.layout.is_contiguous:
        raise Unpackable(NOT_FOR_SCORES)

    def square(batch: PaddedBatch) -> Array:
        return scores.layout.arrange(value.on(batch), batch)

    packer.batches.each(square)
    return square


def _sequences(packer: GraphPacker, square: Square) -> Iterator[tuple[Array, Array]]:
    """For each sample sequence, the longest last: its real queries with the real keys, and with the padded ones."""
    with np.errstate(all="ignore"):
        arrays = packer.batches.each(square)
    for batch, array in zip(packer.batches.all, arrays, strict=True):
        array = np.broadcast_to(array, (len(batch.lengths), array.shape[1], batch.width, array.shape[3]))
        for rows, length in zip(array, batch.lengths, strict=True):
            yield rows[:length, :length], rows[:length, length:]


def combine(packer: GraphPacker, op: str, first: PaddedValue, second: PaddedValue) -> PaddedValue:
    if isinstance(first, Known) and op in ("add", "multiply", "maximum"):
        first, second = second, first
    if not isinstance(first, Scores | Probabilities):
        raise Unpackable(NOT_FOR_SCORES)
    square = _per_pair(packer, first, second)
    if isinstance(first, Scores) and op in ("add", "subtract"):
        before, sign = first.added, 1 if op == "add" else -1
        return replace(first, added=lambda batch: before(batch) + sign * square(batch))
    number = one_number([real for real, _ in _sequences(packer, square)])
    if isinstance(first, Probabilities):
        if op not in ("multiply", "divide") or number != 1:
            raise Unpackable(_CHANGES_WEIGHTS)
        return first
    if number is None:
        raise Unpackable("the scale of attention must be one number for all batches")
    if op == "maximum" and number <= HIDDEN:
        return replace(first, added=lambda batch: np.maximum(first.added(batch), square(batch)))
    if not number or op not in ("multiply", "divide"):
        raise Unpackable(NOT_FOR_SCORES)
    power = 1 if op == "multiply" else -1
    return replace(
        first, scale=first.scale * number**power, added=lambda batch: first.added(batch) * square(batch) ** float(power)
    )


def mask(packer: GraphPacker, condition: Known, first: PaddedValue, second: PaddedValue) -> PaddedValue:
    """A `Where` that puts something else in place of some scores, or of some weights."""
    scores, other = (second, first) if isinstance(first, Known) else (first, second)
    if not isinstance(scores, Scores | Probabilities):
        raise Unpackable(NOT_FOR_SCORES)
    chosen, stand_in = _per_pair(packer, scores, condition), _per_pair(packer, scores, other)

    def replaced(batch: PaddedBatch) -> Array:
        return chosen(batch) if scores is second else ~chosen(batch)

    if isinstance(scores, Probabilities):
        changed = any(real.any() for real, _ in _sequences(packer, replaced))
        if changed or any(pad.any() for _, pad in _sequences(packer, lambda b: replaced(b) & (stand_in(b) != 0))):
            raise Unpackable(_CHANGES_WEIGHTS)
        return scores
    for parts in _sequences(packer, lambda batch: replaced(batch) & ~(stand_in(batch) <= HIDDEN)):
        if any(part.any() for part in parts):
            raise Unpackable(f"the scores that it masks must become {HIDDEN:g} or less, or they keep some weight")
    return replace(scores, added=lambda batch: np.where(replaced(batch), np.float32(-np.inf), scores.added(batch)))


def softmax(packer: GraphPacker, scores: Scores, over: list[Factor]) -> Probabilities:
    if over == [SEQUENCE]:
        added, layout = scores.added, scores.layout.renamed({SEQUENCE: KEYS, KEYS: SEQUENCE})
        scores = Scores(layout, scores.keys, scores.queries, scores.scale, lambda batch: added(batch).swapaxes(1, 2))
    elif over != [KEYS]:
        raise Unpackable("attention's softmax must be over the keys alone")
    sequences = list(_sequences(packer, scores.added))
    if not all((padded <= HIDDEN).all() for _, padded in sequences):
        raise Unpackable(
            "no mask hides the padded keys from this attention, so padding would change its result; "
            "export the model with its attention mask as an input"
        )
    squares = [real for real, _ in sequences]
    if (number := one_number(squares)) is not None and HIDDEN < number < -HIDDEN:
        return Probabilities(scores.layout, scores, ByDistance())
    longest = len(squares[-1][0])
    full = np.maximum(np.broadcast_to(squares[-1], (longest, longest, squares[-1].shape[2])), _LOWEST_BIAS)
    bias = np.concatenate([full[0, :0:-1], full[:, 0]])  # By the query's position less the key's.
    expected = sliding_window_view(bias, longest, axis=0)[..., ::-1].transpose(0, 2, 1)
    for real in squares:
        found, wanted = np.maximum(real, _LOWEST_BIAS), expected[: real.shape[1], : real.shape[1]]
        if not (found == wanted).all() and not np.allclose(found, wanted, rtol=1e-6, atol=1e-6):
            raise Unpackable("its mask or bias must depend only on the padding, and on the distance from query to key")
    if not (np.isfinite(bias).all() and (bias[longest - 1] > HIDDEN).all()):
        raise Unpackable("its mask hides real tokens from themselves")
    return Probabilities(scores.layout, scores, by_distance(bias, packer.batches.is_open))


def attend(packer: GraphPacker, weights: Probabilities, values: Packed, kept: int) -> Packed:
    """Both have the result's `kept` axes, and then the one that is summed."""
    own = weights.layout.axes
    if PaddedLayout(own[kept:]).factors != [KEYS] or PaddedLayout(values.layout.axes[kept:]).factors != [SEQUENCE]:
        raise Unpackable("attention's weights must be summed with values over the keys")
    values = replace(values, layout=values.layout.renamed({SEQUENCE: KEYS}))
    layout = common_layout(packer, [weights, values])
    if not weights.layout.is_contiguous or (SEQUENCE,) not in own or (BATCH in layout) != (BATCH in weights.layout):
        raise Unpackable(MIXES)
    # In a packed row, heads come before their features.
    order = sorted(range(kept), key=lambda place: not own[place])
    wide = broadcast(packer, values, layout.with_axis(own.index((SEQUENCE,)), ()))
    name = _add_attention(packer, weights, packer.out.view(wide.name, wide.layout.permuted(order)))
    return packer.packed_in_order(layout, order, name)


def _add_attention(packer: GraphPacker, weights: Probabilities, values: str) -> str:
    scores, mask, heads, out = weights.scores, weights.by_distance, weights.layout.width, packer.out
    before, after = mask.reach
    attrs: dict[str, Any] = {"heads": heads, "scale": scores.scale, "causal": after == 0}
    if before is not None or after:
        attrs["window"] = mask.reach
    keys, values, kv_heads = _without_repeats(out, scores.keys, values, heads)
    if kv_heads < heads:
        attrs["kv_heads"] = kv_heads
    extras = {}
    if mask.bias is not None:
        extras["bias"] = out.constant(np.broadcast_to(mask.bias, (heads, mask.bias.shape[1])).copy(), "by_distance")
        if mask.slopes is not None:
            extras["slopes"] = out.constant(np.broadcast_to(mask.slopes, (2, heads)).copy(), "slopes")
        attrs |= {"extras": tuple(extras), "clamped": mask.longest is None}
    if longest := mask.longest or min(packer.thresholds, default=None):
        packer.position_limits.append(longest)
        attrs["longest"] = longest
    return out.add("attention", scores.queries, keys, values, *extras.values(), **attrs)


def _without_repeats(out: RowBuilder, keys: str, values: str, heads: int) -> tuple[str, str, int]:
    """An export repeats grouped keys and values for each head that shares them. Also gives how many heads are left."""
    both = [out.selection(name) for name in (keys, values)]
    for kv_heads in (count for count in range(1, heads) if heads % count == 0):
        groups = [each.columns.reshape(kv_heads, heads // kv_heads, -1) for each in both]
        firsts = [group[:, 0].ravel() for group in groups]
        repeats = all((group == group[:, :1]).all() for group in groups)
        if (
            repeats
            and all((np.diff(each) == 1).all() for each in firsts)
            and all(each.signs.min() > 0 for each in both)
        ):
            keys, values = (out.pick(out.flat(each.source), own) for each, own in zip(both, firsts, strict=True))
            return keys, values, kv_heads
    return keys, values, heads
