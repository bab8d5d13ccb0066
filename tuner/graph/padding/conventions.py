"""Which of a padded graph's inputs hold tokens, and how it is told where the padding is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from tuner.graph.ir import Graph, TensorType

Meaning = Literal["real", "padded", "additive", "lengths"]

_KEEP_IDS = "Add Cast Clip Expand Flatten Identity Max Min Mod Reshape Slice Squeeze Sub Transpose Unsqueeze Where"
_COMPARISONS = "Equal Greater GreaterOrEqual Less LessOrEqual"
_MOST_SPECIAL_IDS = 64


@dataclass(frozen=True)
class InputConvention:
    tokens: tuple[str, ...]
    """The inputs with a row for each token."""
    ids: tuple[str, ...]
    """Those of them that index tables."""
    special_ids: tuple[int, ...]
    """The numbers that the graph compares ids with."""
    mask: str | None = None
    meaning: Meaning = "real"
    """The mask is 1 on real tokens, 1 on padding, minus infinity on padding, or each sequence's length."""
    pad_id: int | None = None
    """Where there is no mask, the graph may make one from this id in its first input."""
    sequence_first: frozenset[str] = frozenset()
    """The inputs that are [sequence, batch, …]."""
    batch_size: int | None = None
    length: int | None = None
    """These two are set where the file fixes them."""

    @property
    def never_padded(self) -> bool:
        """One sequence at a time, of any length, and no mask."""
        return self.mask is None and self.pad_id is None and self.batch_size == 1 and self.length is None

    def feeds(self, padded: Mapping[str, Array], lengths: Array) -> dict[str, Array]:
        """The graph's inputs, in any dtype, given the token inputs as [batch, sequence, …]."""
        feeds = dict(padded)
        real = np.arange(feeds[self.tokens[0]].shape[1]) < lengths[:, None]
        if self.pad_id is not None:
            feeds[self.tokens[0]] = np.where(real, feeds[self.tokens[0]], self.pad_id)
        if self.mask:
            masks = {"real": real, "padded": ~real, "additive": np.where(real, 0, -np.inf), "lengths": lengths}
            feeds[self.mask] = masks[self.meaning]
        return {name: array.swapaxes(0, 1) if name in self.sequence_first else array for name, array in feeds.items()}


def conventions(graph: Graph) -> list[InputConvention]:
    """The readings that the inputs allow, the likeliest first."""
    kinds = {name: kind for name, kind in graph.inputs.items() if isinstance(kind, TensorType)}
    readers = graph.readers()
    ids, floats, masks, special = [], [], [], set()
    for name, kind in kinds.items():
        indexes, compared = _uses(graph, name)
        unused_ids = kind.dtype == "int64" and not readers[name] and "mask" not in name.lower()
        if len(kind.shape) == 2 and (indexes or unused_ids):
            ids.append(name)
            special |= compared
        elif len(kind.shape) > 2 and kind.dtype == "float32" and all(isinstance(n, int) for n in kind.shape[2:]):
            floats.append(name)
        elif len(kind.shape) == 2 or (len(kind.shape) == 1 and kind.dtype == "int64" and kind.shape != ("…",)):
            masks.append(name)
        else:
            raise InputError(
                f"the input {name!r} is {kind}; an input must be ids or a mask [batch, sequence], "
                "lengths [batch], or floats [batch, sequence, fixed sizes]"
            )
    if len(masks) > 1:
        raise InputError(f"only one input can be the mask, but none of {', '.join(masks)} is ids or features")
    if not (tokens := (*ids, *floats)):
        raise InputError("the model has no input of tokens: neither ids that index a table, nor features")
    if taken := {"offsets", "output"}.intersection(tokens):
        raise InputError(f"an input cannot be named {min(taken)!r}, which a packed model takes for its own use")
    plain = _with_axes(InputConvention(tokens, tuple(ids), tuple(sorted(special)), next(iter(masks), None)), kinds)
    if plain.mask is None:
        return [*(replace(plain, pad_id=number) for number in plain.special_ids[:4]), plain]
    meanings: list[Meaning] = ["real", "padded"]
    if len(kinds[plain.mask].shape) == 1:
        meanings = ["lengths"]
    elif plain.mask == "attention_mask" and kinds[plain.mask].dtype == "int64":
        meanings = ["real"]
    elif kinds[plain.mask].dtype == "float32":
        meanings.append("additive")
    return [replace(plain, meaning=each) for each in meanings]


def _uses(graph: Graph, name: str) -> tuple[bool, set[int]]:
    """Whether the input indexes a table, and the numbers that it is compared with."""
    copies, indexes, compared = {name}, False, set()
    few = {each: values for each, values in graph.parameters.items() if values.size <= _MOST_SPECIAL_IDS}
    numbers = {each: {int(x) for x in values.ravel().tolist() if 0 <= x < 2**31} for each, values in few.items()}
    for node in graph.nodes:
        op = node.op.removeprefix("onnx.")
        if op in _KEEP_IDS.split() and len(node.inputs) == 1 and node.inputs[0] in numbers:
            numbers[node.name] = numbers[node.inputs[0]]
        if not copies.intersection(node.inputs[1:] if op in ("Where", "Gather") else node.inputs):
            continue
        if op == "Cast" and node.attrs["type"].dtype == "bool":
            compared.add(0)
        elif op in _COMPARISONS.split():
            compared.update(*(numbers.get(each, ()) for each in node.inputs))
        elif op in _KEEP_IDS.split():
            copies.add(node.name)
        indexes |= op == "Gather" and node.attrs["type"].dtype == "float32"
    return indexes, compared


def _with_axes(convention: InputConvention, kinds: Mapping[str, TensorType]) -> InputConvention:
    """The batch comes first, unless an axis's name says otherwise, or the mask's axes are the other way round."""
    axes = {name: kind.shape[:2] for name, kind in kinds.items() if len(kind.shape) > 1}
    mask = axes.get(convention.mask or "")

    def is_turned(name: str) -> bool:
        first, second = axes[name]
        if "batch" in f"{first} {second}".lower():
            return "batch" not in str(first).lower()
        return name != convention.mask and first != second and mask == (second, first)

    turned = frozenset(filter(is_turned, axes))
    batch_first = [pair[::-1] if name in turned else pair for name, pair in axes.items()]
    fixed: list[int | None] = []
    for place, what in enumerate(("batch size", "length")):
        sizes = {size for pair in batch_first if isinstance(size := pair[place], int)}
        if len(sizes) > 1:
            raise InputError(f"the inputs disagree on the {what}: {', '.join(f'{n} is {k}' for n, k in kinds.items())}")
        fixed.append(next(iter(sizes), None))
    if fixed[1] == 1:
        raise InputError("the model was exported for sequences of one token")
    return replace(convention, sequence_first=turned, batch_size=fixed[0], length=fixed[1])
