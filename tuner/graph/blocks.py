"""The parts that transformers share, as nodes of a graph. Tensors are packed, with their heads side by side."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from tuner.graph.builder import Builder


def rms_norm(builder: Builder, x: str, weight: Array, eps: float, heads: int = 1) -> str:
    """With several heads, each is normed alone, and they share a weight of a head's size."""
    return builder.add("rms_norm", x, builder.constant(weight, "norm_weight"), eps=float(eps), heads=heads)


def layer_norm(builder: Builder, x: str, weight: Array, bias: Array | None, eps: float) -> str:
    shift = [] if bias is None else [builder.constant(bias, "norm_bias")]
    return builder.add("layer_norm", x, builder.constant(weight, "norm_weight"), *shift, eps=float(eps))


@dataclass(frozen=True)
class RotaryAngles:
    tables: Mapping[bool, tuple[str, str]]
    """Each token's cosines and signed sines, by whether pairs are interleaved. Those that nothing reads are pruned."""


def rotary_angles(builder: Builder, frequencies: ArrayLike, scale: float = 1.0) -> RotaryAngles:
    """An angle is a position times a frequency, in float32. `scale` multiplies its cosine and its sine."""

    def table(function: str, signed: str) -> str:
        values = builder.add("sinusoid", signed, function=function)
        return values if scale == 1 else builder.add("multiply", values, builder.constant(float(scale)))

    # The first of a pair takes its partner times minus the sine, which is the sine of minus the angle.
    pairs = np.multiply.outer(np.array([-1, 1], np.float32), np.asarray(frequencies, np.float32))
    tables = {}
    for interleaved in (False, True):
        signed = builder.constant((pairs.T if interleaved else pairs).flatten(), "frequencies")
        tables[interleaved] = table("cos", signed), table("sin", signed)
    return RotaryAngles(tables)


def rotary(builder: Builder, x: str, angles: RotaryAngles, heads: int, interleaved: bool = False) -> str:
    """Rotates the first elements of each head, two for each frequency. Pairs are half of those apart, or neighbours."""
    return builder.add("rotary", x, *angles.tables[interleaved], heads=heads, interleaved=interleaved)


def gated(builder: Builder, gate: str, up: str, activation: str) -> str:
    """`activation` is an element-wise operator of graphs, such as silu, gelu or gelu_tanh."""
    return builder.add("multiply", builder.add(activation, gate), up)


@dataclass(frozen=True)
class Relative:
    """DeBERTa's relative positions: a score gains `scale * (q[i]·keys[r] + k[j]·queries[r])`."""

    buckets: Array
    """The row `r`, by the query's position less the key's: [2n - 1]. Greater distances take the end values."""
    keys: Array | None
    queries: Array | None
    """Each is [R, heads * head size]."""


def attention(
    builder: Builder,
    q: str,
    k: str,
    v: str,
    *,
    heads: int,
    scale: float,
    kv_heads: int | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    relative: Relative | None = None,
    keys: str | None = None,
) -> str:
    """`window` is how many keys a query sees before its own, and after it.

    `bias` is [heads, 2n - 1], by the query's position less the key's. Greater distances take the end values.
    `keys` is an int64 value: a token for which it is not 0 is hidden as a key, and is still a query.
    """
    extras = {}
    if bias is not None:
        extras["bias"] = builder.constant(np.asarray(bias, np.float32), "position_bias")
    if relative is not None:
        extras |= _relative_products(builder, q, k, relative, heads)
    if keys is not None:
        extras["keys"] = keys
    settings: dict[str, Any] = {
        "kv_heads": None if kv_heads == heads else kv_heads,
        "causal": causal or None,
        "window": window and tuple(window),
        "softcap": softcap,
        "extras": tuple(extras) or None,
        "clamped": bias is not None or None,
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    return builder.add("attention", q, k, v, *extras.values(), heads=heads, scale=float(scale), **settings)


def _relative_products(builder: Builder, q: str, k: str, relative: Relative, heads: int) -> dict[str, str]:
    buckets, products = np.asarray(relative.buckets), {}
    for role, x, table in (("by_query", q, relative.keys), ("by_key", k, relative.queries)):
        if table is None:
            continue
        if table.ndim != 2 or table.shape[1] % heads:
            raise InputError(f"a table of relative positions must be [rows, {heads} heads], not {list(table.shape)}")
        if buckets.min() < 0 or buckets.max() >= len(table):
            found = f"{buckets.min()} to {buckets.max()}"
            raise InputError(f"relative positions fall in buckets {found}, but their table has {len(table)} rows")
        by_head = np.ascontiguousarray(table.reshape(len(table), heads, -1).transpose(1, 0, 2), np.float32)
        products[role] = builder.add("head_product", x, builder.constant(by_head, "relative_positions"))
    return {"buckets": builder.constant(buckets, "buckets"), **products} if products else {}
