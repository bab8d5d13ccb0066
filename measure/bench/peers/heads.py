"""What the families of attention without a softmax share: packed `q`, `k` and `v`, with or without heads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from measure.bench.peers.operands import Operands, OperandsOf, loop
from measure.bench.peers.patterns import SIZE, Pattern
from ragtune.runtime.arrays import Array


def patterns(statements: Sequence[str], constants: Sequence[str], variant: str = "") -> list[Pattern]:
    """The statements as they are, and without the index `h`. Keys have offsets of their own unless it is causal."""
    dims = {"i": "offsets", "j": "offsets" if variant == "causal" else "kv_offsets", "d": SIZE, "e": SIZE}
    scalars: dict[str, list[str]] = {name: [] for name in constants}
    with_heads = {"q": ["i", "h", "d"], "k": ["j", "h", "d"], "v": ["j", "h", "e"]}
    without = {"q": ["i", "d"], "k": ["j", "d"], "v": ["j", "e"]}
    return [
        Pattern({**dims, "h": SIZE}, with_heads | scalars, statements, variant),
        Pattern(dims, without | scalars, [statement.replace("h,", "") for statement in statements], variant),
    ]


def operands_of(setting: Setting) -> OperandsOf:
    """Each is `[rows, heads, features]`."""
    heads = setting.found.size("h")

    def operands(piece: Piece) -> Operands:
        q, k, v = (piece.arrays[name] for name in "qkv")
        q, k, v = (each.reshape(len(each), heads, each.shape[-1]) for each in (q, k, v))
        queries = piece.arrays["offsets"]
        keys = piece.arrays.get("kv_offsets", queries)
        return Operands({"q": (q, queries), "k": (k, keys), "v": (v, keys)}, queries, v.shape[1:])

    return operands


def square_bytes(setting: Setting) -> Callable[[int, int], int]:
    return lambda sequences, longest: 12 * setting.found.size("h") * longest**2


def onnx_graph(setting: Setting, nodes: Sequence[Any], **inputs: Any) -> Any:
    """The nodes make `result` from `queries`, `keys` and `values`, all with heads first."""
    from measure.bench.peers.onnx_graph import Graph, node

    names = {"q": "queries", "k": "keys", "v": "values"}
    first = [node("Transpose", [packed], [turned], perm=[1, 0, 2]) for packed, turned in names.items()]
    last = node("Transpose", ["result"], ["out"], perm=[1, 0, 2])
    return Graph([*first, *nodes, last], dict.fromkeys(names, (np.float32, [None] * 3)) | inputs, {}, setting.threads)


def causal_onnx_loops(setting: Setting, name: str, nodes: Sequence[Any]) -> Iterator[Engine]:
    """A block of queries meets only the keys up to its end. The nodes also take its `first_row`."""
    graph = onnx_graph(setting, nodes, first_row=(np.int64, []))

    def bind(size: int, arrays: dict[str, Array], shape: tuple[int, ...]) -> Call:
        calls = []
        for start in range(0, shape[0], size):
            q, k, v = arrays["q"][start : start + size], arrays["k"][: start + size], arrays["v"][: start + size]
            calls.append(graph.bind({"q": q, "k": k, "v": v, "first_row": np.array(start)}, (len(q), *shape[1:])))
        return calls[0] if len(calls) == 1 else lambda: np.concatenate([call() for call in calls])

    for size in (128, 256):
        yield loop(f"{name} in blocks of {size}", operands_of(setting), functools.partial(bind, size))
