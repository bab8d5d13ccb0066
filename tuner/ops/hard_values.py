"""Inputs that real data holds, and normal noise does not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.ops.ir import Program
from tuner.ops.samples import integer_range

Change = Callable[[Array, np.random.Generator, float], Any]
"""From noise, a generator and the type's largest number, to values that broadcast to the noise's shape."""

_LARGE = 10000.1
_TIMESTAMP = 1_700_000_000
"""In seconds. float32 cannot tell it from its neighbours."""
_LARGEST = {"float32": (2 - 2**-23) * 2.0**127, "bfloat16": (2 - 2**-7) * 2.0**127, "float16": 65504.0}


def _masked(noise: Array, rng: np.random.Generator, mask: float) -> Array:
    """The last third, which covers whole rows and segments, and a third of the rest."""
    hidden = rng.random(noise.shape) < 1 / 3
    hidden.reshape(-1)[2 * hidden.size // 3 :] = True
    return np.where(hidden, mask, noise)


def _extremes(noise: Array, rng: np.random.Generator, largest: float) -> Array:
    sizes = rng.choice([0, 1e-30, 1 / largest**0.5, 1, 100, largest**0.5, largest], noise.shape)
    signed: Array = np.copysign(sizes, noise)
    return signed


def _clustered(noise: Array, rng: np.random.Generator, largest: float) -> Array:
    """Rows near one of three points, which inputs of one shape share: distances within a cluster cancel if expanded."""
    centres = np.random.default_rng(0).normal(0, 10, (3, *noise.shape[1:]))
    return centres[np.arange(len(noise)) % 3] + noise / 1000 if noise.ndim else noise


KINDS: dict[str, Change] = {
    "a large mean": lambda noise, rng, largest: noise + _LARGE,
    "equal values": lambda noise, rng, largest: _LARGE,
    "tight clusters": _clustered,
    "zeros": lambda noise, rng, largest: 0.0,
    "outliers": lambda noise, rng, largest: np.where(rng.random(noise.shape) < 0.03, 1000 * noise, noise),
    "values from -12 to 12": lambda noise, rng, largest: rng.uniform(-12, 12, noise.shape),
    "extremes": _extremes,
    "masks of the lowest number": lambda noise, rng, largest: _masked(noise, rng, -largest),
    "masks of -inf": lambda noise, rng, largest: _masked(noise, rng, -np.inf),
}
_ONE_INPUT_AT_A_TIME = ("masks of the lowest number", "masks of -inf")
"""A mask is one argument. In all of them at once, it would only overflow their products."""


def hard_inputs(program: Program, noise: Mapping[str, Array], seed: int = 0) -> Iterator[tuple[str, dict[str, Array]]]:
    """Each kind of hard value, in words, with the inputs to put in place of `noise`'s. Weights stay as they are."""
    rng = np.random.default_rng(seed)
    names = [each.name for each in program.inputs if not each.is_integer and not program.is_constant(each.name)]
    yield from _hard_integers(program, noise, rng)
    if not names:
        return

    def changed(name: str, change: Change) -> Array:
        values = np.empty_like(noise[name])
        values[...] = change(noise[name].astype(np.float64), rng, _LARGEST[values.dtype.name])
        return values

    for kind, change in KINDS.items():
        groups = [[name] for name in names] if kind in _ONE_INPUT_AT_A_TIME else [names]
        for group in groups:
            yield f"{kind} in {' and '.join(group)}", {name: changed(name, change) for name in group}


def _hard_integers(
    program: Program, noise: Mapping[str, Array], rng: np.random.Generator
) -> Iterator[tuple[str, dict[str, Array]]]:
    tensors = [each for each in program.inputs if each.is_integer and not each.index_into]
    tensors = [each for each in tensors if not program.is_constant(each.name)]
    if wide := [each.name for each in tensors if noise[each.name].itemsize > 1]:
        yield f"timestamps in {' and '.join(wide)}", {name: noise[name] + _TIMESTAMP for name in wide}
        yield f"negative numbers in {' and '.join(wide)}", {name: noise[name] - 50 for name in wide}
    if narrow := {each.name: integer_range(each) for each in tensors if each.name not in wide}:
        ends = {name: rng.choice(pair, noise[name].shape).astype(noise[name].dtype) for name, pair in narrow.items()}
        yield f"extremes in {' and '.join(narrow)}", ends
