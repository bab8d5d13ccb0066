"""Going through a padded graph once, and writing the packed one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ragtune.errors import InputError
from ragtune.limits import MAX_LENGTH
from ragtune.runtime.arrays import Array
from tuner.graph.ir import SEGMENTS, TOKENS, Graph, Node, TensorType, prune
from tuner.graph.ops.padded import PREFIX, with_gaps
from tuner.graph.padding.batches import LONGEST, PaddedBatch, SampleBatches
from tuner.graph.padding.conventions import InputConvention
from tuner.graph.padding.layout import BATCH, SEQUENCE, Axis, PaddedLayout, features, fixed_axis, is_fixed
from tuner.graph.padding.rows import RowBuilder
from tuner.graph.padding.values import FeatureValue, Known, Packed, PaddedValue, Probabilities, Unpackable, placeholder
from tuner.graph.registry import attribute, find, register

Rule = Callable[..., Any]
_COMPARISONS = ("Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min")
_INDEX_ARITHMETIC = ("Add", "Div", "Mod", "Sub", "Trilu")


def rule(*ops: str) -> Callable[[Rule], Rule]:
    """Register `function(packer, node, *operands)` as these ONNX operators' `unpad`. It returns the node's value."""

    def add(function: Rule) -> Rule:
        for op in ops:
            register(PREFIX + op, unpad=function)
        return function

    return add


@dataclass(frozen=True)
class Packing:
    graph: Graph
    convention: InputConvention
    layouts: Mapping[str, PaddedLayout]
    """Of each output that the padded graph's own nodes give."""
    longest: int


class GraphPacker:
    def __init__(self, graph: Graph, convention: InputConvention) -> None:
        self.convention, self.out = convention, RowBuilder()
        self._graph, self._nodes = prune(graph), graph.by_name()
        self._kinds = {name: kind for name, kind in graph.inputs.items() if isinstance(kind, TensorType)}
        self.batches = SampleBatches(convention, self._kinds)
        self.batch_axis: Axis = () if convention.batch_size == 1 else (BATCH,)
        self.ids: dict[str, str] = {}
        """The packed value of each input of ids."""
        self.example_sizes: list[int] = []
        """Where a reshape has failed, its sizes. An exporter may have left its example's length or batch size there."""
        self.position_limits: list[int] = []
        self.position_functions: dict[bytes, str] = {}
        """The packed value of each, by a digest of its sample."""
        self.angles: list[Known] = []
        """What the graph has taken a sine or a cosine of."""
        self.thresholds: list[int] = []
        """Numbers beyond the long sample that positions are measured against. A mask may change from there on."""
        self.values: dict[str, Any] = {name: Known.of(values) for name, values in graph.parameters.items()}
        """A `PaddedValue`, a tuple of them, the name of a value that was packed already, or why there is none."""
        self._constants: dict[str, Any] = dict(graph.parameters)
        self._given = set(self._kinds)
        """Values that do not come from evaluating their node."""

    def run(self) -> Packing:
        for name in self._kinds:
            self.values[name] = self._input(name)
        for node in self._graph.nodes:
            if node.name == self._graph.result:
                break
            self.out.origin = node.origin
            try:
                self.values[node.name] = self._translate(node)
            except (Unpackable, ValueError, IndexError) as error:
                self.values[node.name] = _refusal(node, error)
                # In a branch that is not taken, it does not matter.
                if not node.attrs.get("conditional") and node.op != "item":
                    raise self.values[node.name] from None
        self.out.origin = ""
        results = {name: self.values[value] for name, value in self._graph.output_values().items()}
        _raise_any(results.values())
        graph = prune(self.out.finish({name: self._output(name, value) for name, value in results.items()}))
        layouts = {name: value.layout for name, value in results.items() if isinstance(value, Packed)}
        longest = min(self.position_limits, default=MAX_LENGTH if self.batches.is_open else self.batches.long.width)
        return Packing(graph, self.convention, layouts, longest)

    def example(self, value: Known) -> Array:
        """The value on one batch, for what is the same on all: its rank, its type and its fixed sizes."""
        return value.on(self.batches.short[0])

    def rank(self, value: PaddedValue) -> int:
        return self.example(value).ndim if isinstance(value, Known) else value.layout.rank

    def constant(self, value: PaddedValue | None, what: str) -> Array:
        """An operand that must be the same in every batch."""
        if (found := self.constant_or_none(value)) is None:
            raise Unpackable(f"its {what} must be the same for every batch")
        return found

    def constant_or_none(self, value: PaddedValue | None) -> Array | None:
        if not isinstance(value, Known):
            return None
        first = self.example(value)
        if value.is_constant:
            return first
        # The short ones first, since the long one may be costly.
        same = all(np.array_equal(first, value.on(batch)) for batch in self.batches.short)
        return first if same and np.array_equal(first, self.batches.each(value.on)[-1]) else None

    def row(self, value: Packed) -> str:
        """The value's features as one row, in the order of its axes."""
        return self.out.view(value.name, value.layout)

    def packed(self, layout: PaddedLayout, name: str, fill: float | None = None) -> Packed:
        """The value whose features `name` holds in the order of the layout's axes."""
        name = self.out.spread(self.out.flat(name), TOKENS if SEQUENCE in layout else SEGMENTS, layout.width)
        return Packed(PaddedLayout.dense(layout.axes), name, fill)

    def packed_in_order(
        self, layout: PaddedLayout, order: Sequence[int], name: str, fill: float | None = None
    ) -> Packed:
        """As `packed`, where `name` holds the features of the layout's first axes in this order."""
        result = self.packed(layout.permuted(order), name, fill)
        return replace(result, layout=result.layout.permuted(np.argsort(order).tolist()))

    def dense(self, value: Packed) -> Packed:
        """The same value, in a row that holds just its features in the order of its axes."""
        return self.packed(value.layout, self.row(value), value.fill)

    def _input(self, name: str) -> PaddedValue:
        convention, kind = self.convention, self._kinds[name]
        if name in convention.ids:
            self.ids[name] = self.out.input(name, TensorType((TOKENS,), "int64"))
            if name == "token_type_ids" and "logits" not in self._graph.outputs:
                self.ids[name] = self.out.add("zeros_unless_given", name)
        if name in convention.ids or name == convention.mask:
            return Known(lambda batch: batch.feeds[name], reads_ids=name in convention.ids)
        sizes = kind.sizes[2 - len(kind.shape) :]
        ragged = [self.batch_axis, (SEQUENCE,)]
        if name in convention.sequence_first:
            ragged.reverse()
        layout = PaddedLayout.dense([*ragged, *map(fixed_axis, sizes)])
        return self.packed(layout, self.out.input(name, TensorType((TOKENS, *sizes))))

    def _output(self, name: str, value: Any) -> str:
        if isinstance(value, str):
            return value
        if not isinstance(value, Packed):
            what = "does not depend on the tokens' features" if isinstance(value, Known) else "is attention's square"
            raise InputError(f"the output {name!r} {what}, so it has no packed form; export the model without it")
        axes = list(value.layout.axes)
        if not self.batch_axis and () in axes:
            axes.remove(())
        sizes = [features(axis) for axis in axes if is_fixed(axis) or features(axis) > 1]
        return self.out.shaped(self.row(value), sizes)

    def _translate(self, node: Node) -> Any:
        operands = [self.values[name] for name in node.inputs]
        if node.op == "onnx.If":
            _raise_any(operands[:1])
            taken = operands[1] if self.constant(operands[0], "condition").all() else operands[2]
            _raise_any([taken])
            self._given.add(node.name)
            return taken
        _raise_any(operands)
        if node.op == "item" and isinstance(operands[0], tuple):
            self._given.add(node.name)
            if node.attrs["index"] >= len(operands[0]):
                raise Unpackable("it is an output that only training needs")
            return operands[0][node.attrs["index"]]
        if node.op == "unpadded":
            return self._output(node.origin, operands[0])
        if node.op != "item" and not node.op.startswith(PREFIX):
            # It was written over packed values already.
            given = zip(node.inputs, operands, strict=True)
            names = [x if isinstance(x, str) else self.out.constant(self._graph.parameters[n], n) for n, x in given]
            return self.out.add(node.op, *names, **node.attrs)
        unpad, read = find(node.op, "unpad"), _read(node, operands)
        if not all(isinstance(each, Known) for each in read):
            if unpad is None:
                raise Unpackable("this operator is supported on masks, shapes and weights, but not on tokens")
            found = unpad(self, node, *with_gaps(node, operands))
            has_tuple_of_results = not isinstance(node.attrs["type"], TensorType)
            return (found,) if has_tuple_of_results and isinstance(found, FeatureValue) else found
        value = Known(
            lambda batch: self._compute(node.name, batch),
            all(isinstance(each, Known) and each.is_constant for each in operands),
            any(each.reads_ids for each in read),
        )
        if not value.is_constant and not value.reads_ids:
            self._note_positions(node, read)
        look_up = find(node.op, "look_up")
        return (look_up and look_up(self, node, *operands)) or value

    def _note_positions(self, node: Node, operands: list[Known]) -> None:
        """What the samples alone would not show of a node that may work on positions."""
        op = node.op.removeprefix(PREFIX)
        if op in ("Sin", "Cos"):
            self.angles.append(operands[0])
        if op not in _COMPARISONS + _INDEX_ARITHMETIC:
            return
        for number in (self.example(each) for each in operands if each.is_constant):
            # A float that is added, or one far below 0, is a mask's fill.
            is_index = number.dtype.kind in "iu"
            if number.size != 1 or not (is_index or op in _COMPARISONS):
                continue
            size = abs(number.item()) if is_index else number.item()
            if LONGEST - 1 <= size < MAX_LENGTH and any(map(self._is_ragged, operands)):
                self.thresholds.append(int(size))

    def _is_ragged(self, value: Known) -> bool:
        return len({value.on(batch).shape for batch in self.batches.short}) > 1

    def _compute(self, name: str, batch: PaddedBatch) -> Any:
        """Without recursion, since a chain of such nodes can be as long as the graph."""

        def ready(name: str) -> Any:
            value = self.values[name]
            if isinstance(value, FeatureValue):
                return placeholder(value.layout.shape(batch))
            if name in self._given:
                return value.on(batch)
            return (self._constants if value.is_constant else batch.computed).get(name)

        waiting = [name]
        while waiting:
            if ready(waiting[-1]) is not None:
                waiting.pop()
                continue
            node = self._nodes[waiting[-1]]
            operands = [ready(each) for each in node.inputs]
            if missing := [each for each, operand in zip(node.inputs, operands, strict=True) if operand is None]:
                waiting += missing
                continue
            if batch.width > LONGEST and self.batches.is_open and _is_square(self.batches.long.computed.get(node.name)):
                raise node.refusal(f"it has a number for each pair of tokens, and {batch.width} tokens are too many")
            store = self._constants if self.values[node.name].is_constant else batch.computed
            store[node.name] = _evaluated(node, operands, batch)
        return ready(name)


def reason_of(error: Exception) -> str:
    return " ".join(str(error.__cause__ or error).split())[:200]


def _refusal(node: Node, error: Exception) -> InputError:
    if isinstance(error, InputError):
        return error
    return node.refusal(str(error) if isinstance(error, Unpackable) else f"its operands do not fit it: {error}")


def _raise_any(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, InputError):
            raise value


def _read(node: Node, operands: list[Any]) -> list[Any]:
    """The operands whose elements matter. Attention's weights are never NaN on real tokens."""
    if node.op in ("onnx.Shape", "onnx.Size") or (node.op == "onnx.IsNaN" and isinstance(operands[0], Probabilities)):
        return []
    return operands[:1] if node.op == "onnx.CastLike" else operands


def _is_square(sample: Any) -> bool:
    """Of a value on the long batch."""
    return isinstance(sample, np.ndarray) and sample.size >= LONGEST**2


def _evaluated(node: Node, operands: list[Any], batch: PaddedBatch) -> Any:
    if node.op == "onnx.IsNaN" and not any(operands[0].strides):
        return np.broadcast_to(np.isnan(operands[0].flat[:1][0]), operands[0].shape)
    try:
        with np.errstate(all="ignore"):
            return attribute(node, "evaluate")(node, operands, None)
    except Exception as error:  # ONNX's reference raises whatever NumPy does.
        raise node.refusal(f"it fails on {len(batch.lengths)} sequences of {batch.width}: {reason_of(error)}") from None
