"""Lining operands up, and giving a `Known` value its packed form by what it holds on real tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import TOKENS
from tuner.graph.padding.batches import PaddedBatch
from tuner.graph.padding.layout import BATCH, SEQUENCE, Axis, PaddedLayout, Ragged, Run, fixed_axis, outline, size_of
from tuner.graph.padding.packer import GraphPacker
from tuner.graph.padding.positions import by_position
from tuner.graph.padding.values import MIXES, Known, Packed, PaddedValue, Unpackable


def common_layout(packer: GraphPacker, operands: Sequence[PaddedValue]) -> PaddedLayout:
    """The dense layout that the operands broadcast to."""
    short = packer.batches.short
    shapes = [[each.on(batch).shape for batch in short] for each in operands if isinstance(each, Known)]
    layouts = [each.layout for each in operands if not isinstance(each, Known)]
    rank = max(map(packer.rank, operands))
    axes: list[Axis] = []
    for own in zip(*(layout.ranked(rank).axes for layout in layouts), strict=True):
        if len(outlines := {outline(axis) for axis in own if axis}) > 1:
            raise Unpackable(MIXES)
        axes.append(next(iter(outlines), ()))
    if any(PaddedLayout(tuple(axes)).factors.count(each) > 1 for each in Ragged):
        raise Unpackable(MIXES)
    for shape in shapes:
        for place, sizes in enumerate(zip(*shape, strict=True), rank - len(shape[0])):
            if not axes[place] and set(sizes) != {1}:
                axes[place] = _new_axis(packer, sizes, PaddedLayout(tuple(axes)))
    return PaddedLayout.dense(axes)


def _new_axis(packer: GraphPacker, sizes: Sequence[int], layout: PaddedLayout) -> Axis:
    for factor in (BATCH, SEQUENCE):
        if factor not in layout and list(sizes) == [size_of(factor, batch) for batch in packer.batches.short]:
            return (factor,)
    if len(set(sizes)) > 1 or sizes[0] < 1:
        raise Unpackable(MIXES)
    return fixed_axis(sizes[0])


def broadcast(packer: GraphPacker, value: Packed, layout: PaddedLayout) -> Packed:
    """A view of the value with the layout's shape."""
    own = value.layout.ranked(layout.rank)
    repeated = [tuple(Run(each.size, 0) if isinstance(each, Run) else each for each in axis) for axis in layout.axes]
    view = own.with_axes(axis or wider for axis, wider in zip(own.axes, repeated, strict=True))
    if SEQUENCE in own or SEQUENCE not in view:
        return replace(value, layout=view)
    return Packed(view, packer.out.spread(value.name, TOKENS, packer.out.width(value.name)))


@dataclass(frozen=True)
class Observation:
    """A known value on one batch."""

    real: Array
    """[real tokens, features], or [sequences, features] where the layout has no sequence axis."""
    padded: Array
    positions: Array
    lengths: Array
    """These two are of each row of `real`."""


def observe(packer: GraphPacker, value: Known, layout: PaddedLayout) -> list[Observation]:
    def on(batch: PaddedBatch) -> Observation:
        array = layout.arrange(value.on(batch), batch)[:, :, 0]
        real = batch.real if SEQUENCE in layout else np.ones((len(batch.lengths), 1), bool)
        # One row for each sequence is enough, where nothing differs.
        if array.shape[:2] == (1, 1):
            return Observation(array[0].repeat(len(real), 0), array[0], np.zeros_like(batch.lengths), batch.lengths)
        array, (rows, positions) = np.broadcast_to(array, (*real.shape, array.shape[2])), np.nonzero(real)
        return Observation(array[real], array[~real], positions, batch.lengths[rows])

    return packer.batches.each(on)


def one_number(arrays: Sequence[Array]) -> float | None:
    """The number that fills all of the arrays, if there is one."""
    first = next((array.flat[0] for array in arrays if array.size), None)
    return float(first) if first is not None and all((array == first).all() for array in arrays) else None


def lift(packer: GraphPacker, value: Known, layout: PaddedLayout) -> tuple[str, float | None]:
    """A packed value that broadcasts to the layout's rows, and its fill."""
    seen, out = observe(packer, value, layout), packer.out
    fill, last = one_number([each.padded for each in seen]), seen[-1].real
    if not all(np.isfinite(each.real).all() for each in seen):
        raise Unpackable("one of its operands is NaN or infinite on real tokens")

    def explains(guesses: Iterable[Array]) -> bool:
        return all(np.allclose(each.real, guess, 2e-6, 1e-30) for each, guess in zip(seen, guesses, strict=True))

    def constant(row: Array) -> str:
        return out.constant(row.astype(np.float32) if one_number([row]) is None else np.float32(row[0]))

    if explains(last[0] for _ in seen):
        return constant(last[0]), fill
    longest = packer.batches.long.width
    if len(last) >= longest and SEQUENCE in layout and explains(last[each.positions] for each in seen):
        return by_position(packer, value, layout), fill
    # At least 1, so that an empty sequence pools to 0 and not to NaN.
    length = out.add("maximum", out.add("lengths"), out.constant(1.0))
    for exponent in (1.0, -1.0, 0.5, -0.5):
        unit = seen[0].real[0] / seen[0].lengths[0] ** exponent
        if explains(unit * each.lengths[:, None] ** exponent for each in seen):
            term = length if exponent == 1 else out.add("power", length, exponent=exponent)
            return out.add("multiply", term, constant(unit)), fill
    # The sum of the positions, counted from 1, by which a weighted mean divides.
    if explains((each.lengths * (each.lengths + 1) / 2)[:, None] for each in seen):
        half = out.add("multiply", length, out.constant(0.5))
        return out.add("multiply", half, out.add("add", length, out.constant(1.0))), fill
    raise Unpackable(
        "one of its operands depends on the padded length, the batch or the ids. "
        "Only a constant, or a function of a token's position or of its sequence's length, can be packed"
    )
