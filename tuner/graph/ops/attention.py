"""Attention within each sequence. Heads lie side by side in a tensor's one fixed axis.

| Attribute | Meaning |
|---|---|
| `heads`, `kv_heads` | of the queries, and of the keys and values if those have fewer |
| `scale`, `softcap` | a score is `scale * q·k`, or `softcap * tanh(scale * q·k / softcap)` |
| `causal`, `window` | the keys that a query sees: `window` is (before, after), and neither counts the query |
| `query` | "first", "last" or "at": only that token asks, so the queries and the result have a row for each sequence |
| `extras` | the roles of the inputs after the queries, keys and values. Without it, a fourth input is a `bias` |
| `clamped` | distances beyond the ends of `bias` take the end values. Otherwise the table limits a sequence's length |
| `longest` | a limit on a sequence's length, where the mask is known only so far |

| Role | Type | Meaning |
|---|---|---|
| `bias` | [heads, 2n - 1] | added to the score, by distance: the query's position less the key's |
| `slopes` | [2, heads] | what the bias gains with each step beyond its first end, and beyond its last (ALiBi) |
| `buckets` | int64 [2n - 1] | a row `r` by distance, clamped |
| `by_query`, `by_key` | [rows, heads, R] | the query's or the key's element `r` is added to `q·k`, as in DeBERTa |
| `keys` | int64 [T] | a token whose value is not 0 is hidden as a key |
| `places` | [B, 1] | the token that asks, if `query` is "at" |
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import SEGMENTS, TOKENS, Node, TensorType, Type
from tuner.graph.operands import choice, floats, tensors
from tuner.graph.ops.segments import PICKS, PLACES, picked_place, place_term
from tuner.graph.registry import Pattern, register
from tuner.graph.writer import ExpressionWriter
from tuner.ops.attention import Reach, attend, key_head

_Operand = TypeVar("_Operand")
_DTYPES = {
    "bias": "float32",
    "slopes": "float32",
    "buckets": "int64",
    "by_query": "float32",
    "by_key": "float32",
    "keys": "int64",
    "places": "float32",
}
_QUERY_BLOCK = 128
"""NumPy takes this many queries at once, so that its memory grows with the length and not with its square."""


def extras_of(node: Node, operands: Sequence[_Operand]) -> dict[str, _Operand]:
    """What stands for each input after the queries, keys and values, by its role."""
    return dict(zip(node.attrs.get("extras", ("bias",)), operands[3:], strict=False))


def _heads(node: Node) -> tuple[int, int]:
    return node.attrs["heads"], node.attrs.get("kv_heads") or node.attrs["heads"]


def _reach(node: Node) -> Reach:
    before, after = node.attrs.get("window") or (None, None)
    return before, 0 if node.attrs.get("causal") else after


def _infer(node: Node, inputs: Sequence[Type]) -> Type:
    roles = node.attrs.get("extras", ("bias",) if len(inputs) > 3 else ())
    if len(set(roles) & _DTYPES.keys()) != len(roles):
        raise node.refusal(f"its further inputs may be {', '.join(_DTYPES)}, each once, and not {', '.join(roles)}")
    kinds = tensors(node, inputs, *["float32"] * 3, *(_DTYPES[role] for role in roles))
    (q, k, v), (heads, kv_heads) = kinds[:3], _heads(node)
    if "query" in node.attrs:
        choice(node, "query", PICKS)
    if min(heads, kv_heads) < 1 or heads % kv_heads:
        raise node.refusal(f"{heads} heads cannot share the keys of {kv_heads}")
    if (
        (q.rows, k.rows, v.rows) != (SEGMENTS if "query" in node.attrs else TOKENS, TOKENS, TOKENS)
        or any(len(x.sizes) != 1 or x.sizes[0] % count for x, count in ((q, heads), (k, kv_heads), (v, kv_heads)))
        or q.sizes[0] // heads != k.sizes[0] // kv_heads
    ):
        raise node.refusal(f"{q}, {k} and {v} are not the queries, keys and values of {heads} heads")
    if any(side is not None and side < 0 for side in _reach(node)):
        raise node.refusal(f"a window counts the keys before and after a query, so it cannot be {node.attrs['window']}")
    if node.attrs.get("softcap") is not None and not node.attrs["softcap"] > 0:
        raise node.refusal(f"softcap must be above 0, not {node.attrs['softcap']}")
    _check_extras(node, q, extras_of(node, kinds))
    return q.with_sizes([v.sizes[0] // kv_heads * heads])


def _check_extras(node: Node, q: TensorType, extras: Mapping[str, TensorType]) -> None:
    heads = node.attrs["heads"]
    bias, buckets = extras.get("bias"), extras.get("buckets")
    if bias and (bias.rows or len(bias.sizes) != 2 or bias.sizes[0] != heads or bias.sizes[1] % 2 == 0):
        raise node.refusal(f"the bias must be [{heads}, 2n - 1], by the distance from key to query, not {bias}")
    if "slopes" in extras and (extras["slopes"].shape != (2, heads) or not bias or not node.attrs.get("clamped")):
        raise node.refusal(f"slopes must be [2, {heads}], and continue a clamped bias")
    if buckets and (buckets.rows or len(buckets.sizes) != 1 or buckets.sizes[0] % 2 == 0):
        raise node.refusal(f"the buckets must be [2n - 1], by the distance from key to query, not {buckets}")
    products = [(extras[role], rows) for role, rows in (("by_query", q.rows), ("by_key", TOKENS)) if role in extras]
    if bool(buckets) != bool(products):
        raise node.refusal("buckets and the products that they pick from come together")
    for product, rows in products:
        if product.shape != (rows, heads, products[0][0].shape[-1]):
            raise node.refusal(f"a relative product must be [{rows}, {heads}, buckets], not {product}")
    if "keys" in extras and extras["keys"].shape != (TOKENS,):
        raise node.refusal(f"hidden keys are marked by a number for each token, not by {extras['keys']}")
    if extras.get("places") != (PLACES if node.attrs.get("query") == "at" else None):
        raise node.refusal(f'a query "at" needs its places as {PLACES}, and no other takes any')


def _evaluate(node: Node, arrays: Sequence[Array], offsets: Array) -> Array:
    (heads, kv_heads), (before, after) = _heads(node), _reach(node)
    q = arrays[0].reshape(len(arrays[0]), kv_heads, heads // kv_heads, arrays[0].shape[1] // heads)
    k, v = (x.reshape(len(x), kv_heads, 1, x.shape[1] // kv_heads) for x in arrays[1:3])
    result, extras = np.zeros((len(q), heads * v.shape[-1]), v.dtype), extras_of(node, arrays)
    for segment, (start, stop) in enumerate(itertools.pairwise(offsets)):
        length = stop - start
        asking = np.arange(length)
        if length and "query" in node.attrs:
            asking = asking[[picked_place(node.attrs["query"], extras.get("places"), segment, length)]]
        for at in range(0, len(asking), _QUERY_BLOCK):
            places = asking[at : at + _QUERY_BLOCK]
            rows = np.array([segment]) if "query" in node.attrs else start + places
            first = 0 if before is None else max(0, places[0] - before)
            end = length if after is None else min(length, places[-1] + after + 1)
            seen = slice(start + first, start + end)
            products = (q[rows].transpose(1, 2, 0, 3) @ k[seen].transpose(1, 2, 3, 0)).reshape(heads, len(rows), -1)
            distance = np.subtract.outer(places, np.arange(first, end))
            weights = _softmax(_scores(node, products, distance, extras, rows, seen))
            mixed = weights.reshape(kv_heads, -1, *distance.shape) @ v[seen].transpose(1, 2, 0, 3)
            result[rows] = mixed.transpose(2, 0, 1, 3).reshape(len(rows), -1)
    return result


def _scores(node: Node, scores: Array, distance: Array, extras: Mapping[str, Array], rows: Array, seen: slice) -> Array:
    """From the products [heads, queries, keys], which are overwritten."""
    if "buckets" in extras:
        bucket = _by_distance(extras["buckets"], distance)[None]
        if "by_query" in extras:
            scores += np.take_along_axis(extras["by_query"][rows].transpose(1, 0, 2), bucket, 2)
        if "by_key" in extras:
            scores += np.take_along_axis(extras["by_key"][seen].transpose(1, 2, 0), bucket, 1)
    scores *= node.attrs["scale"]
    if softcap := node.attrs.get("softcap"):
        scores = np.tanh(scores / float(softcap)) * float(softcap)
    if "bias" in extras:
        scores += _by_distance(extras["bias"], distance)
    if "slopes" in extras:
        for slopes, steps in zip(extras["slopes"], (-distance, distance), strict=True):
            scores += slopes[:, None, None] * np.maximum(steps - extras["bias"].shape[1] // 2, 0).astype(scores.dtype)
    if "keys" in extras:
        scores[:, :, extras["keys"][seen] != 0] = -np.inf
    for limit, steps in zip(_reach(node), (distance, -distance), strict=True):
        if limit is not None:
            np.copyto(scores, -np.inf, where=steps > limit)
    return scores


def _by_distance(table: Array, distance: Array) -> Any:
    return table.take(distance + table.shape[-1] // 2, axis=-1, mode="clip")


def _softmax(scores: Array) -> Any:
    """A query that sees no key gets zeros."""
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1)


def _express(writer: ExpressionWriter, node: Node) -> None:
    (q, k, v), extras, (heads, kv_heads) = node.inputs[:3], extras_of(node, node.inputs), _heads(node)
    depth, width = writer.type(q).sizes[0] // heads, writer.type(v).sizes[0] // kv_heads
    h, j, d, e = writer.index("h", heads), writer.index("j"), writer.index("d", depth), writer.index("e", width)
    (row,), group = writer.row(q), key_head(h, heads, kv_heads)
    position = f"({place_term(writer, pick, extras.get('places'), j)})" if (pick := node.attrs.get("query")) else row
    distance = f"{position} - {j}"

    product = f"sum({d}, {writer.read_head(q, h, d, depth)} * {writer.read_head(k, group, d, depth, row=j)})"
    for role in [role for role in ("by_query", "by_key") if role in extras]:
        place = _clamped(distance, writer.type(extras["buckets"]))
        bucket = writer.read(extras["buckets"], [place], index_into=writer.axes(extras[role])[-1])
        product = f"({product} + {writer.read(extras[role], [h, bucket], row=j if role == 'by_key' else '')})"
    terms = attend(
        lambda name, term: writer.let([h, j] if "query" in node.attrs else [h, row, j], term),
        product=product,
        biases=_biases(writer, node, h, distance),
        value=writer.read_head(v, group, e, width, row=j),
        position=position,
        scale=float(node.attrs["scale"]),
        reach=_reach(node),
        softcap=float(node.attrs.get("softcap") or 0),
    )
    writer.define_heads(node, terms.result, h, e)


def _biases(writer: ExpressionWriter, node: Node, head: str, distance: str) -> list[str]:
    extras, terms = extras_of(node, node.inputs), []
    if "bias" in extras:
        table = writer.type(extras["bias"])
        middle = table.sizes[-1] // 2
        place = _clamped(distance, table) if node.attrs.get("clamped") else f"{distance} + {middle}"
        terms.append(writer.read(extras["bias"], [head, place]))
        if "slopes" in extras:
            for side, steps in enumerate((f"-({distance})", distance)):
                terms.append(f"{writer.read(extras['slopes'], [str(side), head])} * maximum({steps} - {middle}, 0)")
    if "keys" in extras:
        terms.append(f"where({writer.read(extras['keys'], row='j')} == 0, 0.0, -inf)")
    return terms


def _clamped(distance: str, table: TensorType) -> str:
    last = table.sizes[-1] - 1
    return f"minimum(maximum({distance} + {last // 2}, 0), {last})" if last else "0"


def _longest(node: Node, inputs: Sequence[TensorType]) -> int | None:
    bias = extras_of(node, inputs).get("bias")
    return bias.sizes[1] // 2 + 1 if bias and not node.attrs.get("clamped") else node.attrs.get("longest")


register(
    "attention",
    pattern=Pattern.ROOT,
    # It has no weights to round ahead of time, and rounding its operands to int8 costs more than it saves.
    cheapest="bfloat16",
    infer=_infer,
    evaluate=_evaluate,
    express=_express,
    longest=_longest,
)


def _infer_head_product(node: Node, inputs: Sequence[Type]) -> Type:
    """Each head of `x` times that head's rows of a table [heads, R, head size]. Heads may share a head of `x`.

    With `flat`, the result's heads lie side by side in one axis, as those of `x` do.
    """
    x, table = floats(node, inputs, 2)
    if table.rows or len(table.sizes) != 3 or len(x.sizes) != 1 or not x.rows:
        raise node.refusal(f"{x} cannot be multiplied by the table {table}")
    if x.sizes[0] % table.sizes[2] or table.sizes[0] % (x.sizes[0] // table.sizes[2]):
        raise node.refusal(f"the heads of {x} are not those of the table {table}")
    return x.with_sizes([table.sizes[0] * table.sizes[1]] if node.attrs.get("flat") else table.sizes[:2])


def _evaluate_head_product(node: Node, arrays: Sequence[Array], offsets: Array) -> Any:
    x, table = arrays
    heads = x.reshape(len(x), x.shape[1] // table.shape[2], table.shape[2]).transpose(1, 0, 2)
    result = (heads.repeat(len(table) // len(heads), axis=0) @ table.transpose(0, 2, 1)).transpose(1, 0, 2)
    return result.reshape(len(x), len(table) * table.shape[1]) if node.attrs.get("flat") else result


def _express_head_product(writer: ExpressionWriter, node: Node) -> None:
    x, table = node.inputs
    (heads, _, depth), (h, r, _) = writer.type(table).sizes, writer.axes(table)
    d, group = writer.index("d", depth), key_head(h, heads, writer.type(x).sizes[0] // depth)
    term = f"sum({d}, {writer.read_head(x, group, d, depth)} * {writer.read(table, [h, r, d])})"
    if node.attrs.get("flat"):
        writer.define_heads(node, term, h, r)
    else:
        writer.define(node, term, [*writer.row(node.name), h, r])


register(
    "head_product",
    pattern=Pattern.ANCHOR,
    cheapest="bfloat16",
    infer=_infer_head_product,
    evaluate=_evaluate_head_product,
    express=_express_head_product,
)
