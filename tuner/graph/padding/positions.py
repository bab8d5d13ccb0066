"""Functions of a token's position. Sines and cosines are computed, at any length, and the rest are tabulated."""

from __future__ import annotations

import hashlib

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.padding.batches import PaddedBatch
from tuner.graph.padding.layout import PaddedLayout, features
from tuner.graph.padding.packer import GraphPacker
from tuner.graph.padding.values import Known

_MOST_POSITIONS, _MOST_NUMBERS = 1 << 16, 1 << 24
"""Of a table."""
_FITTED_POSITIONS = 48


def by_position(packer: GraphPacker, value: Known, layout: PaddedLayout) -> str:
    """The packed form of a value that the samples have shown to depend on the position alone."""
    shapes = [(1,) * layout.rank + value.on(batch).shape for batch in packer.batches.short]
    varies = np.array(shapes)[:, -layout.rank :].max(0) > 1
    # Heads share their angles, which are then computed once.
    own = layout.with_axes(axis if kept else () for axis, kept in zip(layout.axes, varies, strict=True))

    def rows(batch: PaddedBatch) -> Array:
        return own.arrange(value.on(batch), batch)[0, :, 0].astype(np.float32)

    sample = rows(packer.batches.long)
    # So do layers.
    if (key := hashlib.sha256(sample.tobytes()).digest()) not in packer.position_functions:
        farther = packer.batches.farthest(rows, min(_MOST_POSITIONS, _MOST_NUMBERS // own.width))
        table = farther if np.allclose(farther[: len(sample)], sample, 2e-6, 1e-6) else sample
        name = _sinusoids(packer, table) if len(table) > len(sample) else None
        packer.position_functions[key] = name or _tabulated(packer, table)
    sizes = [(features(mine), features(axis)) for mine, axis in zip(own.axes, layout.axes, strict=True)]
    return packer.out.repeated(packer.position_functions[key], [pair for pair in sizes if pair[1] > 1])


def _tabulated(packer: GraphPacker, table: Array) -> str:
    packer.position_limits.append(len(table))
    return packer.out.add("gather", packer.out.constant(table, "by_position"), packer.out.add("positions", start=0))


def _sinusoids(packer: GraphPacker, table: Array) -> str | None:
    """If each column is a multiple of the sine or cosine of the position times a frequency.

    A frequency must be right to its last bit, so it is not estimated. It is the angle of position 1, and so is among
    the angles that the graph takes a sine or cosine of.
    """
    angles = [packer.example(each).ravel() for each in packer.angles]
    if not angles or not np.isfinite(table).all():
        return None
    candidates = np.unique(np.concatenate(angles).astype(np.float32))
    places = np.unique(np.geomspace(1, len(table), _FITTED_POSITIONS).astype(np.int64) - 1)
    waves = np.concatenate([function(_angles(places, candidates)) for function in (np.sin, np.cos)], axis=1)
    energies, columns = np.maximum((waves**2).sum(0), 1e-300), table[places].astype(np.float64).T
    best, amplitudes = [], []
    for column in columns:
        scales = column @ waves / energies
        best.append(int(np.abs(waves * scales - column[:, None]).max(0).argmin()))
        amplitudes.append(scales[best[-1]])
    is_cosine, frequencies = np.array(best) >= len(candidates), candidates[np.array(best) % len(candidates)]
    factors = np.where(np.isclose(amplitudes, 1, 0, 2e-7), 1, amplitudes)
    every = np.arange(len(table))
    for column, cosine, frequency, factor in zip(table.T, is_cosine, frequencies, factors, strict=True):
        wave = (np.cos if cosine else np.sin)(_angles(every, frequency))
        if not np.allclose(column, factor * wave, 0, 1e-6 * abs(factor)):
            return None
    out, terms = packer.out, []
    for function, chosen in (("sin", ~is_cosine), ("cos", is_cosine)):
        if chosen.any():
            name = out.add("sinusoid", out.constant(frequencies, "frequencies"), function=function)
            terms.append(out.add("multiply", name, out.constant(factors * chosen)))
    return out.add("add", *terms) if len(terms) > 1 else terms[0]


def _angles(positions: Array, frequencies: Array) -> Array:
    return np.multiply.outer(positions.astype(np.float32), frequencies).astype(np.float64)
