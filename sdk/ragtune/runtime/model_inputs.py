"""A model's prelude: its inputs are checked, and its positions worked out, once a batch for all layers."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array, dense, read_offsets, view_of
from ragtune.runtime.steps import ModelInput, ModelTensor, Positions, Steps


def prepare(steps: Steps, arguments: Mapping[str, Any]) -> tuple[dict[str, Array], array[int]]:
    """Every tensor that a batch brings, and its offsets. Native code trusts what passes here."""
    names = [*(each.name for each in steps.inputs), "offsets"]
    given = flattened(arguments, names)
    optional = [each.name for each in steps.inputs if each.optional]
    problems = [f"{name} is unknown" for name in given if name not in names]
    problems = problems or [f"{name} is missing" for name in names if given.get(name) is None and name not in optional]
    if problems:
        hint = "; sequences are packed, so there is no mask" if "attention_mask" in given else ""
        raise InputError(f"{', '.join(problems)}: the arguments here are {', '.join(names)}{hint}")
    offsets = read_offsets("offsets", given["offsets"])
    bounds = np.frombuffer(offsets, np.int64)
    lengths = bounds[1:] - bounds[:-1]
    tensors = {
        each.name: _checked(each, steps.values[each.name], given[each.name], offsets)
        for each in steps.inputs
        if given.get(each.name) is not None
    }
    if steps.max_length is not None and len(lengths) and lengths.max() > steps.max_length:
        at = int(lengths.argmax())
        raise InputError(f"sequence {at} has {lengths[at]} tokens, but the model has positions for {steps.max_length}")
    tensors |= {name: np.zeros(offsets[-1], np.int64) for name in optional if name not in tensors}
    return tensors | {each.name: _positions(each, tensors, bounds, lengths) for each in steps.positions}, offsets


def flattened(arguments: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The tensors of a tuple `x` are the inputs `x.0`, `x.1` and so on."""
    flat = {}
    for name, value in arguments.items():
        if isinstance(value, (tuple, list)) and any(other.startswith(f"{name}.") for other in names):
            flat.update(flattened({f"{name}.{at}": inner for at, inner in enumerate(value)}, names))
        else:
            flat[name] = value
    return flat


def _checked(declared: ModelInput, kind: ModelTensor, value: Any, offsets: array[int]) -> Array:
    name, integers = declared.name, kind.dtype == "int64"
    if integers and isinstance(value, list | tuple):
        try:
            value = np.asarray(value, None if value else np.int64)
        except ValueError:
            raise InputError(f"{name} must be one flat list, sequence after sequence, as offsets divides it") from None
    values = view_of(name, value)
    if values.dtype.kind not in "iu" if integers else values.dtype != kind.dtype:
        raise InputError(f"{name} must {'hold integers' if integers else 'have dtype float32'}, not {values.dtype}")
    shape = kind.shape(offsets)
    if values.shape != shape:
        rows = "tokens, packed," if kind.rows == "T" else "sequences"
        raise InputError(f"{name} must have shape {list(shape)}, for the {rows} of offsets, not {list(values.shape)}")
    if not integers:
        return dense(values)
    ids = np.array(values, np.int64, order="C")  # a copy, which the caller's other threads cannot change
    unsigned = ids.reshape(-1).view(np.uint64)  # negatives become huge
    if declared.below is not None and ids.size and unsigned.max() >= declared.below:
        at = int((unsigned >= declared.below).argmax())
        place = [int(index) for index in np.unravel_index(at, shape)]
        raise InputError(f"{name}{place} is {values.flat[at]}, but the model knows the ids 0 to {declared.below - 1}")
    return ids


def _positions(rule: Positions, tensors: Mapping[str, Array], bounds: Array, lengths: Array) -> Array:
    if rule.ids is None:
        return np.arange(rule.start, rule.start + bounds[-1]) - bounds[:-1].repeat(lengths)
    counted = tensors[rule.ids] != rule.pad_id
    before = np.concatenate(([0], counted.cumsum()))
    return np.where(counted, before[:-1] - before[bounds[:-1]].repeat(lengths) + rule.start, rule.pad_id)
