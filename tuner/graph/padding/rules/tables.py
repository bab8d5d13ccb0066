"""Looking tokens up in tables of weights, which is where their features come from."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import Node
from tuner.graph.padding.batches import PaddedBatch
from tuner.graph.padding.layout import SEQUENCE, PaddedLayout, fixed_axis
from tuner.graph.padding.packer import GraphPacker
from tuner.graph.padding.values import Known, Packed, Unpackable
from tuner.graph.registry import register


def _look_up(packer: GraphPacker, node: Node, table: Known, indices: Known) -> Packed | None:
    """None where the indices are neither ids nor positions, so that the result is just another known value."""
    if not table.is_constant or indices.is_constant or node.attrs.get("axis", 0) != 0:
        return None
    batches, rows = packer.batches.short, packer.example(table)
    if rows.dtype.kind != "f" or not rows.size:
        return None
    shapes, batch_axis = [indices.on(batch).shape for batch in batches], packer.batch_axis
    for axes in ((batch_axis, (SEQUENCE,)), ((SEQUENCE,), batch_axis), ((SEQUENCE,),)):
        layout = PaddedLayout(axes).reshaped(shapes, batches)
        if layout and (ids := _as_ids(packer, indices, layout, len(rows))):
            found = packer.out.add("gather", packer.out.constant(rows.reshape(len(rows), -1), node.inputs[0]), ids)
            return packer.packed(PaddedLayout((*layout.axes, *map(fixed_axis, rows.shape[1:]))), found)
    if indices.reads_ids and any(indices.on(batch).max(initial=0) >= len(rows) for batch in batches):
        raise Unpackable("the ids are changed before they are looked up; only ids as given, or positions, can be")
    return None


def _as_ids(packer: GraphPacker, indices: Known, layout: PaddedLayout, rows: int) -> str | None:
    def arranged(batch: PaddedBatch) -> Array:
        return np.broadcast_to(layout.arrange(indices.on(batch), batch)[:, :, 0, 0], batch.real.shape)

    def holds(expected: Callable[[PaddedBatch], Array]) -> bool:
        def on(batch: PaddedBatch) -> bool:
            return bool((arranged(batch) == expected(batch))[batch.real].all())

        return all(map(on, packer.batches.short)) and all(packer.batches.each(on))

    for name, packed in packer.ids.items():
        if holds(partial(_given, name)):
            return packed
    start = int(arranged(packer.batches.short[0])[0, 0])
    if not 0 <= start < rows:
        return None
    found = packer.out.add("positions", start=start) if holds(lambda batch: start + np.arange(batch.width)) else None
    for name, pad_id in itertools.product(packer.ids, packer.convention.special_ids):
        if not found and holds(partial(_counted, name, pad_id, start)):
            found = packer.out.add("positions", packer.ids[name], start=start, pad_id=pad_id)
    if found:
        if rows - start < (least := packer.batches.short[0].width):
            raise Unpackable(f"its table has {rows - start} positions, but the model must take {least} tokens")
        packer.batches.limit(rows - start)
        packer.position_limits.append(rows - start)
    return found


def _given(name: str, batch: PaddedBatch) -> Array:
    return batch.ids[name]


def _counted(name: str, pad_id: int, start: int, batch: PaddedBatch) -> Array:
    """RoBERTa's positions."""
    counted = batch.ids[name] != pad_id
    return np.where(counted, start - 1 + counted.cumsum(1), pad_id)


register("onnx.Gather", look_up=_look_up)
