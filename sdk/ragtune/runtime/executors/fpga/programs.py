"""How operands lie in the device's memory, and the instructions for one call."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ragtune.runtime.arrays import Array
from ragtune.runtime.executors.fpga import isa
from ragtune.runtime.executors.fpga.arithmetic import TABLE_ENTRIES, Requantisation, has_table
from ragtune.runtime.executors.fpga.image import Design, Engine, Layer, Tiling
from ragtune.runtime.executors.fpga.isa import WORD_BYTES, Buffer, Gate, Op, encode

CHANNEL_BYTES = WORD_BYTES * len(isa.CHANNEL_FIELDS)
_TABLE_BYTES = 2 * TABLE_ENTRIES


def pack_weights(weights: Array, layer: Layer, engine: Engine) -> Array:
    """As `[group, block of columns, step, column, channel]`: any run of blocks is then one load."""
    padded = np.zeros((len(weights), layer.padded_outputs, layer.padded_inputs), np.int8)
    padded[:, : layer.outputs, : layer.inputs] = weights
    blocks = padded.reshape(len(weights), -1, engine.columns, layer.padded_inputs // engine.depth, engine.depth)
    return np.ascontiguousarray(blocks.swapaxes(2, 3))


def pack_parameters(stage: Requantisation, layer: Layer) -> Array:
    words = np.zeros((len(stage.bias), layer.padded_outputs, len(isa.CHANNEL_FIELDS)), np.int64)
    for word, fields in enumerate(isa.CHANNEL_FIELDS):
        at = 0
        for name, width in fields.items():
            words[:, : layer.outputs, word] |= (getattr(stage, name) & (1 << width) - 1) << at
            at += width
    return words


def gate_of(activation: str) -> Gate:
    if has_table(activation):
        return Gate.TABLE
    return Gate.SIGN if activation == "relu" else Gate.OPEN


@dataclass(frozen=True)
class Addresses:
    """As the device's bus sees them. The last three have one for each layer."""

    inputs: int
    results: int
    weights: Sequence[int]
    parameters: Sequence[int]
    tables: Sequence[int]


@dataclass(frozen=True)
class Tile:
    group: int
    rows: range
    columns: range


def tiles_of(layer: Layer, tiling: Tiling, grouped: bool, offsets: Sequence[int]) -> Iterator[Tile]:
    """The inner loop goes to and fro, so each turn starts with what the last one left in the buffers."""
    spans = list(itertools.pairwise(offsets))
    groups = [[span] for span in spans] if grouped else [[(0, offsets[-1])] if tiling.pack else spans]
    columns = list(_pieces(0, layer.padded_outputs, tiling.columns))
    for group, segments in enumerate(groups):
        rows = [piece for start, end in segments for piece in _pieces(start, end, tiling.rows)]
        outer, inner = (rows, columns) if tiling.outer == "rows" else (columns, rows)
        for turn, held in enumerate(outer):
            for moving in reversed(inner) if turn % 2 else inner:
                yield Tile(group, held, moving) if tiling.outer == "rows" else Tile(group, moving, held)


def _pieces(start: int, end: int, size: int) -> Iterator[range]:
    return (range(at, min(at + size, end)) for at in range(start, end, size))


class Slots:
    """The equal parts of a buffer, and the tile that each holds."""

    def __init__(self, count: int) -> None:
        self._held: list[Hashable] = [None] * count
        self._last_read = [-isa.MOST_PENDING - 1] * count

    def take(self, key: Hashable, turn: int) -> tuple[int, int | None]:
        """The slot for this turn's multiplication, and how many may be pending when it loads: None if it need not."""
        pending = None
        if key in self._held:
            slot = self._held.index(key)
        else:
            slot = self._last_read.index(min(self._last_read))
            self._held[slot], pending = key, min(turn - 1 - self._last_read[slot], isa.MOST_PENDING)
        self._last_read[slot] = turn
        return slot, pending


def array_program(design: Design, at: Addresses, offsets: Sequence[int], result_bytes: int) -> Iterator[bytes]:
    """
    REQUANTISE; LOAD the table
    for each tile:
        LOAD its weights and parameters, and its inputs      # unless a slot has them
        STORE; MULTIPLY
    """
    (layer,), (engine,), tiling = design.layers, design.hardware.engines, design.tiling
    assert tiling
    depth, width = layer.padded_inputs, layer.padded_outputs
    steps, input_slots, weight_slots = depth // engine.depth, Slots(tiling.input_slots), Slots(tiling.weight_slots)
    yield encode(Op.REQUANTISE, gate=gate_of(layer.activation), wide=result_bytes - 1)
    if has_table(layer.activation):
        yield _load(Buffer.TABLE, at.tables[0], _TABLE_BYTES)
    for turn, tile in enumerate(tiles_of(layer, tiling, design.grouped, offsets)):
        rows, columns, channel = len(tile.rows), len(tile.columns), tile.group * width + tile.columns.start
        slot, pending = weight_slots.take(channel, turn)
        weights, parameters = slot * tiling.columns // engine.columns * steps, slot * tiling.columns // engine.lanes
        if pending is not None:
            yield _load(Buffer.WEIGHTS, at.weights[0] + channel * depth, columns * depth, weights, pending)
            source = at.parameters[0] + channel * CHANNEL_BYTES
            yield _load(Buffer.PARAMETERS, source, columns * CHANNEL_BYTES, parameters, pending)
        slot, pending = input_slots.take(tile.rows, turn)
        inputs = slot * tiling.rows * steps
        if pending is not None:
            yield _load(Buffer.INPUTS, at.inputs + tile.rows.start * depth, rows * depth, inputs, pending)
        corner = at.results + (tile.rows.start * width + tile.columns.start) * result_bytes
        words, stride = columns * result_bytes // WORD_BYTES, width * result_bytes // WORD_BYTES
        yield encode(Op.STORE, address=corner, last_row=rows - 1, words=words, stride=stride)
        lasts = {"last_row": rows - 1, "last_block": columns // engine.columns - 1, "last_step": steps - 1}
        yield encode(Op.MULTIPLY, inputs=inputs, weights=weights, parameters=parameters, **lasts)
    yield encode(Op.END)


def dataflow_program(design: Design, at: Addresses, rows: int, result_bytes: int, resident: bool) -> Iterator[bytes]:
    """Fill each stage, unless its weights are `resident` from the last call, then stream the rows through."""
    yield encode(Op.REQUANTISE, gate=0, wide=result_bytes - 1)
    for stage, layer in enumerate(design.layers):
        if not resident:
            yield _load(Buffer.WEIGHTS, at.weights[stage], layer.padded_outputs * layer.padded_inputs, stage=stage)
            if has_table(layer.activation):
                yield _load(Buffer.TABLE, at.tables[stage], _TABLE_BYTES, stage=stage)
        yield _load(Buffer.PARAMETERS, at.parameters[stage], layer.padded_outputs * CHANNEL_BYTES, stage=stage)
    words = rows * design.layers[-1].padded_outputs * result_bytes // WORD_BYTES
    yield encode(Op.STORE, address=at.results, last_row=0, words=words, stride=0)
    yield _load(Buffer.INPUTS, at.inputs, rows * design.layers[0].padded_inputs)
    yield encode(Op.END)


def _load(buffer: Buffer, address: int, size: int, line: int = 0, pending: int = 0, stage: int = 0) -> bytes:
    words = size // WORD_BYTES
    return encode(Op.LOAD, buffer=buffer, stage=stage, pending=pending, line=line, address=address, words=words)
