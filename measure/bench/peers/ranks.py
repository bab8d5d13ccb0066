"""Peers for top-k, argmax and argmin by segment, of scores or of each of several features.

Every way gives the values, or None where they are not asked for, and the places.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.buckets import Bucket, buckets_of, places_of
from measure.bench.peers.engine import Call, Engine, Setting, spans
from measure.bench.peers.patterns import SIZE, Pattern
from ragtune.runtime.arrays import Array
from tuner.ops import program_of

_MISSING = {"best": 0, "place": -1}
"""Past a segment's end."""


def _patterns(features: str) -> Iterator[Pattern]:
    dims, inputs = {"j": "offsets", **dict.fromkeys(features, SIZE)}, {"x": ["j", *features]}
    tail = "".join(f",{dim}" for dim in features)
    forms = {
        "top": [f"best[b,k{tail}] = topk(j, x[j{tail}], k)", f"place[b,k{tail}] = argtopk(j, x[j{tail}], k)"],
        **{
            op: [f"best[b{tail}] = {op}(j, x[j{tail}])", f"place[b{tail}] = arg{op}(j, x[j{tail}])"]
            for op in ("max", "min")
        },
    }
    choices = (["place"], ["best", "place"], ["place", "best"], ["best"])
    for (variant, statements), outputs in itertools.product(forms.items(), choices):
        if variant == "top" or "place" in outputs:
            yield Pattern(dims | {"k": SIZE}, inputs, statements, variant, outputs=outputs)


PATTERNS = [*_patterns(""), *_patterns("d")]


@dataclass(frozen=True)
class _Wanted:
    """What an expression asks for."""

    variant: str
    count: int
    outputs: Sequence[str]
    has_ties: bool
    """Rounded scores are often equal, and PyTorch's `topk` does not take the first of those."""

    @classmethod
    def of(cls, setting: Setting) -> _Wanted:
        pattern, program = setting.found.pattern, program_of(setting.operator)
        has_ties = "place" in pattern.program.outputs and program.inputs[0].dtype != "float32"
        return cls(pattern.variant, setting.found.size("k"), pattern.program.outputs, has_ties)

    def missing(self, piece: Piece) -> Array | None:
        """Which of `[segments, count, ...]` are past their segment's end, if any is."""
        missing = np.arange(self.count) >= piece.lengths[:, None]
        return missing.reshape(*missing.shape, *[1] * (piece.arrays["x"].ndim - 1)) if missing.any() else None


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    wanted = _Wanted.of(setting)
    count, is_top, has_features = wanted.count, wanted.variant == "top", "d" in setting.found.numbers

    def finishing(piece: Piece, compute: Callable[[], Sequence[Any]]) -> Call:
        """`compute` gives each of `wanted.outputs`, with anything past a segment's end."""
        missing = wanted.missing(piece)
        if missing is None:
            return lambda: tuple(compute())
        mask, shape = torch.from_numpy(missing), (len(piece.lengths), count, *piece.arrays["x"].shape[1:])
        pairs = functools.partial(zip, wanted.outputs, strict=True)
        return lambda: tuple(each.view(shape).masked_fill_(mask, _MISSING[name]) for name, each in pairs(compute()))

    def chosen(best: Any, place: Any) -> list[Any]:
        return [best if name == "best" else place for name in wanted.outputs]

    def looped(rank: Callable[[Any, int], Any], piece: Piece) -> Call:
        """A segment with too few rows is padded, untimed."""
        x = torch.from_numpy(piece.arrays["x"])
        filler = x.new_full((count, *x.shape[1:]), -torch.inf)
        parts = [x[rows] for rows in spans(piece.offsets)]
        parts = [part if len(part) >= count else torch.cat([part, filler]) for part in parts]

        def compute() -> list[Any]:
            return chosen(*zip(*[rank(part, 0) for part in parts], strict=True))

        if wanted.missing(piece) is None:
            return lambda: tuple(map(list, compute()))
        return finishing(piece, lambda: list(map(torch.stack, compute())))

    def padded(rank: Callable[[Any, int], Any], is_sorted: bool, pads_untimed: bool, piece: Piece) -> Call:
        x, buckets = torch.from_numpy(piece.arrays["x"]), buckets_of(piece, count, is_sorted)
        order = torch.from_numpy(places_of(buckets))

        def gather_of(bucket: Bucket) -> Call:
            rows, bias = torch.from_numpy(bucket.rows), torch.from_numpy(bucket.bias(x.ndim - 1))
            flat, shape = rows.view(-1), (*rows.shape, *x.shape[1:])

            def gather() -> Any:
                dense = x.index_select(0, flat).view(shape)
                return dense.add_(bias) if is_top else dense

            return functools.cache(gather) if pads_untimed else gather

        gathers = list(map(gather_of, buckets))

        def compute() -> list[Any]:
            results = chosen(*zip(*[rank(gather(), 1) for gather in gathers], strict=True))
            return [torch.cat(each).index_select(0, order) if is_sorted else each[0] for each in results]

        compute()
        return finishing(piece, compute)

    def scattered(piece: Piece) -> Call:
        """Each segment's extreme, and then the least place that holds it."""
        x, owners = torch.from_numpy(piece.arrays["x"]), torch.from_numpy(piece.segments.repeat(piece.lengths))
        x, offsets = x.view(len(x), -1), torch.from_numpy(piece.offsets)
        index, places = owners[:, None].expand_as(x), (torch.arange(len(x)) - offsets[owners])[:, None]
        shape = (len(piece.lengths), x.shape[1])

        def compute() -> list[Any]:
            best = x.new_zeros(shape).scatter_reduce_(0, index, x, f"a{wanted.variant}", include_self=False)
            candidates = torch.where(x == best.index_select(0, owners), places, len(x))
            return chosen(best, places.new_full(shape, len(x)).scatter_reduce_(0, index, candidates, "amin"))

        return finishing(piece, compute)

    def bags(piece: Piece) -> Call:
        """The kernel behind `embedding_bag` keeps the places for its backward pass."""
        x, starts = torch.from_numpy(piece.arrays["x"]), torch.from_numpy(piece.offsets[:-1])
        x, rows = x.view(len(x), -1), torch.arange(len(x))

        def compute() -> list[Any]:
            best, _, _, place = torch._embedding_bag(x, rows, starts, mode=2)
            return chosen(best, place.sub_(starts[:, None]))

        return finishing(piece, compute)

    for name, rank in _pytorch_ranks(wanted, has_features):
        for is_sorted, layout in ((True, "padded in buckets of similar length"), (False, "padded")):
            for pads_untimed in (False, True):
                label = f"{name}, {layout}" + ", copied untimed" * pads_untimed
                prepare = functools.partial(padded, rank, is_sorted, pads_untimed)
                yield Engine(label, ("ragged",), prepare, _padded_bytes(setting, is_sorted), pads_untimed)
        yield Engine(f"a loop of {name}", ("ragged",), functools.partial(looped, rank))
    if not is_top:
        yield Engine("scatter_reduce_", ("ragged",), scattered)
    if wanted.variant == "max":
        yield Engine("embedding_bag", ("ragged",), bags)


def _padded_bytes(setting: Setting, is_sorted: bool) -> Callable[[int, int], int]:
    return lambda sequences, longest: 0 if is_sorted else sequences * longest * (32 + 16 * setting.found.size("d"))


def _pytorch_ranks(wanted: _Wanted, has_features: bool) -> Iterator[tuple[str, Callable[[Any, int], Any]]]:
    """Each takes a tensor and the axis of its rows, and gives values and places."""
    import torch

    def pooled(x: Any, axis: int) -> Any:
        """With the features last, pooling compares a vector of them at a time, and `max` does not."""
        images = x.view(-1, x.shape[axis], 1, x.shape[-1]).permute(0, 3, 1, 2)
        return [each.flatten(1) for each in torch.nn.functional.adaptive_max_pool2d_with_indices(images, 1)]

    def by_sorting(x: Any, axis: int) -> Any:
        return [
            each.narrow(axis, 0, wanted.count).contiguous() for each in x.sort(dim=axis, descending=True, stable=True)
        ]

    if wanted.variant != "top":
        yield wanted.variant, getattr(torch, wanted.variant)
    elif wanted.has_ties:
        yield "a stable sort", by_sorting
    else:
        yield "topk", lambda x, axis: x.topk(wanted.count, axis)
    if wanted.variant == "max" and has_features:
        yield "adaptive_max_pool2d", pooled


def numpy(setting: Setting) -> Iterator[Engine]:
    wanted = _Wanted.of(setting)

    def looped(piece: Piece) -> Call:
        x = piece.arrays["x"]
        nothing = np.full(x.shape[1:], -1)
        parts = [x[rows] for rows in spans(piece.offsets)]
        calls = [getattr(part, f"arg{wanted.variant}") if len(part) else lambda axis: nothing for part in parts]
        return lambda: [call(0) for call in calls]

    if wanted.variant != "top" and len(wanted.outputs) == 1:
        yield Engine(f"a loop of arg{wanted.variant}", ("ragged",), looped)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    wanted, features = _Wanted.of(setting), int("d" in setting.found.numbers)
    largest = int(wanted.variant != "min")
    steps = {"TopK": node("TopK", ["dense", "count"], ["best", "place"], axis=1, largest=largest)}
    if wanted.variant != "top" and len(wanted.outputs) == 1:
        kind = f"Arg{wanted.variant.title()}"
        steps[kind] = node(kind, ["dense"], ["place"], axis=1)
    padding = [node("Gather", ["x", "rows"], ["gathered" if wanted.variant == "top" else "dense"])]
    packed: dict[str, Any] = {"x": (np.float32, [None] * (1 + features)), "rows": (np.int64, [None] * 2)}
    dense = {"dense": (np.float32, [None] * (2 + features))}
    if wanted.variant == "top":
        padding.append(node("Add", ["gathered", "bias"], ["dense"]))
        packed["bias"] = dense["dense"]

    def inputs_of(x: Array, bucket: Bucket, pads_untimed: bool) -> dict[str, Array]:
        given = {"x": x, "rows": bucket.rows, "bias": bucket.bias(features)}
        if pads_untimed:
            return {"dense": x[bucket.rows] + given["bias"] if "bias" in packed else x[bucket.rows]}
        return {name: given[name] for name in packed}

    def prepare(graph: Graph, names: Sequence[str], pads_untimed: bool, piece: Piece) -> Call:
        x, buckets, missing = piece.arrays["x"], buckets_of(piece, wanted.count, True), wanted.missing(piece)
        shape, order = (len(piece.lengths), wanted.count, *x.shape[1:]), places_of(buckets)
        joined = {name: np.empty(shape, np.float32 if name == "best" else np.int64) for name in names}
        parts = spans(np.cumsum([0, *(len(bucket.segments) for bucket in buckets)]))
        calls = [
            graph.bind_to(inputs_of(x, bucket, pads_untimed), {name: joined[name][part] for name in names}, None)
            for bucket, part in zip(buckets, parts, strict=True)
        ]

        def call() -> Any:
            for each in calls:
                each()
            results = {name: joined[name].take(order, 0) for name in wanted.outputs}
            return tuple(
                each if missing is None else np.where(missing, _MISSING[name], each) for name, each in results.items()
            )

        return call

    for (kind, step), pads_untimed in itertools.product(steps.items(), (False, True)):
        nodes, inputs = ([step], dense) if pads_untimed else ([*padding, step], packed)
        weights = {"count": np.array([wanted.count])} if kind == "TopK" else {}
        graph = Graph(nodes, inputs, weights, setting.threads, list(step.output), ["place"])
        name = f"{kind}, padded in buckets of similar length" + ", copied untimed" * pads_untimed
        yield Engine(
            name, ("ragged",), functools.partial(prepare, graph, step.output, pads_untimed), pads_untimed=pads_untimed
        )
