"""The user's texts as two batches, with float32's outputs for them. NumPy computes those, and not a kernel."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import safetensors.numpy

from ragtune.errors import InputError
from ragtune.limits import FEWEST_TEXTS
from ragtune.runtime.arrays import Array
from ragtune.runtime.model_inputs import prepare
from ragtune.runtime.steps import Steps
from ragtune.runtime.text import TextCodec, part_of
from tuner.graph.evaluate import evaluate
from tuner.graph.frontends import Imported
from tuner.graph.ir import Graph, prune
from tuner.graph.passes import run_passes

Entries = Sequence[tuple[str, ...]]

_COUNTED_TEXTS = 20_000
"""Of more, lengths are taken evenly from the whole file."""
_LONGEST_SAMPLE = 2048
_MOST_TEXTS = 512
_MOST_TOKENS = 8192
_MULTIPLY_ADDS = 7e11
"""In one pass over a batch, unless its fewest texts are more already."""
_TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class JudgedBatch:
    inputs: Mapping[str, Array]
    """With the offsets."""
    wanted: Array
    """The model's main output."""

    @property
    def sequences(self) -> int:
        return len(self.inputs["offsets"]) - 1

    def first(self, tokens: float, fewest: int = 1) -> dict[str, Array]:
        """The inputs of as many whole sequences as have about so many tokens."""
        count = int(np.searchsorted(self.inputs["offsets"], tokens, side="right")) - 1
        return part_of(self.inputs, 0, min(max(count, fewest), self.sequences))

    def to_bytes(self) -> bytes:
        tensors = {f"input/{name}": values for name, values in self.inputs.items()} | {"wanted": self.wanted}
        return bytes(safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in tensors.items()}))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        tensors = safetensors.numpy.load(data)
        wanted = tensors.pop("wanted")
        return cls({name.removeprefix("input/"): values for name, values in tensors.items()}, wanted)


def codec_of(imported: Imported, longest: float = math.inf) -> TextCodec:
    if imported.text is None or imported.tokenizer is None:
        raise InputError(
            "this model came with no tokenizer, so it cannot take texts: give it lengths, and for int8 an .npz file "
            "of its packed inputs as the calibration"
        )
    text = imported.text.model_copy(update={"max_length": int(min(imported.text.max_length, longest))})
    return TextCodec(text, imported.tokenizer)


def count_lengths(imported: Imported, entries: Entries) -> dict[int, int]:
    codec, counts = codec_of(imported), Counter[int]()
    counted = entries[:: math.ceil(len(entries) / _COUNTED_TEXTS)]
    for start in range(0, len(counted), _MOST_TEXTS):
        counts.update(np.diff(codec.samples(counted[start : start + _MOST_TEXTS])["offsets"]).tolist())
    return dict(sorted(counts.items()))


def split_texts(imported: Imported, steps: Steps, entries: Entries) -> tuple[JudgedBatch, JudgedBatch]:
    """The batch to search on, and the held-out one. No sequence is in both. `steps` are those at any precision."""
    different = sorted(set(entries))
    drawn = [different[at] for at in np.random.default_rng(0).permutation(len(different))[: 2 * _MOST_TEXTS]]
    tokens = codec_of(imported, _LONGEST_SAMPLE).samples(drawn)
    names = [name for name in (*(each.name for each in steps.inputs), "offsets") if name in tokens]
    sequences = (
        part_of({name: tokens[name] for name in names}, at, at + 1) for at in range(len(tokens["offsets"]) - 1)
    )
    # Texts that differ only in what the tokenizer drops or cuts off are one.
    unique = list({each["input_ids"].tobytes(): each for each in sequences if len(each["input_ids"])}.values())
    if len(unique) < FEWEST_TEXTS:
        raise TooFewTexts(
            f"a quality needs at least {FEWEST_TEXTS} different texts, half to search on and half to confirm with, "
            f"and the model tells {len(unique)} of these apart: give more, or name a precision in its place"
        )
    assert imported.text
    graph = _graph_for(imported.graph, imported.text.main_output)
    weights = sum(graph.parameters[n.inputs[1]].size for n in graph.nodes if n.is_linear_layer(graph.parameters))
    most = min(_MULTIPLY_ADDS / max(weights, 1), _MOST_TOKENS)
    searched, held_out = (_judged(graph, steps, _joined(unique[side::2], most)) for side in (0, 1))
    if imported.text.gives_scores and not all(each.wanted.std() > 0 for each in (searched, held_out)):
        raise InputError("the model gives all these texts the same score, so there is no correlation: give others")
    return searched, held_out


class TooFewTexts(InputError):
    """They can give lengths and a calibration, but no quality can be measured on them."""


def _graph_for(graph: Graph, output: str) -> Graph:
    packed = run_passes(graph, until="prune")
    return prune(replace(packed, result=packed.output_values()[output], outputs=(output,)))


def _joined(sequences: Sequence[Mapping[str, Array]], tokens: float) -> dict[str, Array]:
    offsets = np.cumsum([0, *(each["offsets"][-1] for each in sequences)], dtype=np.int64)
    count = max(int(np.searchsorted(offsets, tokens, side="right")) - 1, FEWEST_TEXTS // 2)
    batch = {name: np.concatenate([each[name] for each in sequences[:count]]) for name in sequences[0]}
    return batch | {"offsets": offsets[: count + 1]}


def _judged(graph: Graph, steps: Steps, batch: Mapping[str, Array]) -> JudgedBatch:
    try:
        prepare(steps, batch)
    except InputError as error:
        raise InputError(f"in the texts, {error}") from None
    offsets, outputs = batch["offsets"], list[Array]()
    firsts = np.unique(offsets[:-1] // _TOKENS_AT_ONCE, return_index=True)[1].tolist()
    for first, stop in zip(firsts, [*firsts[1:], len(offsets) - 1], strict=True):
        part = part_of(batch, first, stop)
        inputs = {name: part.get(name) for name in graph.inputs}
        outputs += evaluate(graph, inputs, part["offsets"], floats=np.float32).values()
    wanted = np.concatenate(outputs).astype(np.float32)
    if not np.isfinite(wanted).all():
        raise InputError("the model gives NaN or infinity for some of these texts, even in float32")
    return JudgedBatch(batch, wanted)
