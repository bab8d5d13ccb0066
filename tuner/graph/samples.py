"""Seeded inputs for checking a model against its original."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from ragtune.runtime.text import TextCodec
from ragtune.runtime.text_settings import HIDDEN_KEYS, PROMPT_MASK
from tuner.graph.compiler import compile_graph
from tuner.graph.frontends import Imported

_LENGTHS = (1, 2, 7, 16, 33, 65)
_LONGEST = 512
"""Past this, the original takes too long."""
_SENTENCES = (
    "How long does it take to boil an egg?",
    "The library opens at nine on weekdays, and an hour later on Saturdays and public holidays.",
    "After three dry summers the river was so low that the ferry could not cross, and the farmers on the far bank "
    "had to drive their sheep to market over the old stone bridge, twelve miles upstream.",
    "Most of a batch is padding when one sentence is much longer than the others.",
    "She tuned the piano twice, but the lowest notes still sounded flat.",
    "Put the egg in boiling water for six minutes if you like the yolk soft, or ten if you like it hard.",
)


def sample_inputs(imported: Imported, lengths: Sequence[int] = ()) -> dict[str, Array]:
    """One packed batch with its `offsets`: short sequences, the longest that the model allows, and some of `lengths`.

    A model with a tokenizer gets text, cut to those lengths, since rounding is judged on what the model will see.
    """
    steps = compile_graph(imported.graph).steps
    longest = min(steps.max_length or max([128, *lengths]), _LONGEST, imported.padded_length or _LONGEST)
    usual = np.quantile(lengths, (0.1, 0.5, 0.9), method="nearest").tolist() if len(lengths) else []
    chosen = [min(max(int(length), 1), longest) for length in (*_LENGTHS, longest, *usual)]
    # The original takes no such input.
    taken = [each for each in steps.inputs if each.name != PROMPT_MASK]
    random = np.random.default_rng(0)
    sequences: list[dict[str, Array]] = []
    for length in chosen:
        sequence: dict[str, Array] = {}
        for each in taken:
            value = steps.values[each.name]
            if value.dtype == "float32":
                sequence[each.name] = random.standard_normal((length, *value.sizes), np.float32)
            elif each.name == HIDDEN_KEYS:
                sequence[each.name] = (np.arange(length) > length // 2).astype(np.int64)
            else:
                ids = np.setdiff1d(np.arange(each.below or 1), imported.masked_ids.get(each.name, ()))
                sequence[each.name] = random.choice(ids, length)
        sequences.append(sequence)
    if texts := _from_text(imported, chosen, longest):
        # Ids outside a table are the tokenizer's fault, and embed() will say so.
        below = {each.name: each.below or np.inf for each in taken}
        if all(name in text and (text[name] < below[name]).all() for text in texts for name in below):
            sequences = texts
    name = steps.inputs[0].name
    inputs = {each.name: np.concatenate([sequence[each.name] for sequence in sequences]) for each in taken}
    return inputs | {"offsets": np.cumsum([0, *(len(sequence[name]) for sequence in sequences)], dtype=np.int64)}


def _from_text(imported: Imported, lengths: Sequence[int], longest: int) -> list[dict[str, Array]]:
    if imported.text is None or imported.tokenizer is None:
        return []
    try:
        codec = TextCodec(imported.text.model_copy(update={"max_length": longest}), imported.tokenizer)
    except InputError:
        return []
    sequences = []
    for number, length in enumerate(lengths):
        words = " ".join(_SENTENCES[(number + at) % len(_SENTENCES)] for at in range(1 + length // 8)).split()
        text = " ".join(words[:length])
        query = _SENTENCES[number % 2 * 4]
        if imported.text.tokens and number % 2:
            tokens = codec.encode([(text,)], imported.text.prompts.get("query", ""), "query")
        else:
            tokens = codec.samples([(query, text) if imported.text.score else (text,)])
        sequences.append({HIDDEN_KEYS: np.zeros_like(tokens["input_ids"])} | tokens)
    return [sequence for sequence in sequences if len(sequence["input_ids"])]
