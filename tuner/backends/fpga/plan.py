"""From a schedule to a design: the hardware, and how the layers lie on it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from ragtune.errors import InputError
from ragtune.runtime.executors.fpga.arithmetic import TABLE_ENTRIES, has_table
from ragtune.runtime.executors.fpga.image import Design, Engine, Hardware, Layer, Tiling
from ragtune.runtime.executors.fpga.isa import CHANNEL_FIELDS, WORD_BYTES
from ragtune.runtime.target import host_arch
from tuner.backends.blocks import round_up
from tuner.backends.fpga.chains import Chain, Link
from tuner.backends.fpga.parts import MEMORY_LATENCY, Part, Resources
from tuner.space import Schedule

REVISION = 1
"""Rises when the same knobs give other hardware."""
LANES = (1, 2, 4)
_MULTIPLIER_LUTS, _LANE_LUTS, _BUS_LUTS = 220, 2000, 2000
"""On a part without DSPs."""
_LUT_LINES = 64
"""A shallower memory is made of LUTs."""
_MOST_LINES = 1 << 16


def design_of(chain: Chain, schedule: Schedule, part: Part) -> Design:
    """Raises InputError if the layers do not fit the hardware."""
    knobs = dict(schedule)
    hardware, layers, tiling = _dataflow(chain, knobs) if chain.streams else _array(chain, knobs, part)
    return Design(
        hardware=hardware,
        input=chain.input,
        layers=tuple(layers),
        grouped=chain.grouped,
        tiling=tiling,
        memory_latency=MEMORY_LATENCY,
        clock_mhz=part.assumed_mhz,
        clock="assumed",
        host=host_arch(),
    )


def _array(chain: Chain, knobs: dict[str, Any], part: Part) -> tuple[Hardware, list[Layer], Tiling | None]:
    """Tiles shrink to what the buffers hold, so one piece of hardware takes layers of many sizes."""
    sizes = {name: knobs[name] for name in ("depth", "columns", "lanes", "input_lines", "weight_lines")}
    engine = Engine(**sizes, parameter_lines=part.block_lines, activation=None if part.room.dsps else "relu")
    (link,) = chain.links
    if engine.activation and has_table(link.activation):
        raise InputError(f"{link.activation} takes two wide multipliers, for which the {part.name} has no room")
    if engine.columns % engine.lanes:
        raise InputError("lanes must divide columns")
    unit = math.lcm(engine.columns, WORD_BYTES)  # A tile's row of results is whole words.
    layer = _layer(link, round_up(link.inputs, engine.depth), round_up(link.outputs, unit))
    steps = layer.padded_inputs // engine.depth
    rows = engine.input_lines // steps
    units = min(engine.weight_lines // steps * engine.columns, engine.parameter_lines * engine.lanes) // unit
    if not rows or not units:
        raise InputError(f"the {'weight' if rows else 'input'} buffer is too small for {link.inputs:,} inputs")
    input_slots, weight_slots = (min(room, 2 if knobs["overlap"] else 1) for room in (rows, units))
    tiling = Tiling(
        rows=min(knobs["tile_rows"], rows // input_slots),
        columns=unit * min(max(knobs["tile_columns"] // unit, 1), units // weight_slots, layer.padded_outputs // unit),
        input_slots=input_slots,
        weight_slots=weight_slots,
        outer=knobs["outer"],
        pack=knobs.get("pack", False),
    )
    return Hardware(architecture="array", engines=(engine,), revision=REVISION), [layer], tiling


def _dataflow(chain: Chain, knobs: dict[str, Any]) -> tuple[Hardware, list[Layer], Tiling | None]:
    depths = [*(knobs[f"depth{at}"] for at in range(len(chain.links))), WORD_BYTES]
    engines, layers, inputs = [], [], round_up(chain.links[0].inputs, depths[0])
    for at, link in enumerate(chain.links):
        columns, steps = knobs[f"columns{at}"], inputs // depths[at]
        outputs = round_up(link.outputs, math.lcm(columns, depths[at + 1]))
        choices = [lanes for lanes in LANES if columns % lanes == 0]
        lanes = next((lanes for lanes in choices if columns <= lanes * steps), choices[-1])
        lines = {
            "input_lines": 2 * steps,
            "weight_lines": outputs // columns * steps,
            "parameter_lines": outputs // lanes,
        }
        if max(lines.values()) > _MOST_LINES:
            raise InputError(f"layer {at} would need a buffer of more than {_MOST_LINES:,} lines")
        engines.append(Engine(depth=depths[at], columns=columns, lanes=lanes, activation=link.activation, **lines))
        layers.append(_layer(link, inputs, outputs))
        inputs = outputs
    fifo = knobs["fifo_words"]
    return Hardware(architecture="dataflow", engines=tuple(engines), fifo_words=fifo, revision=REVISION), layers, None


def _layer(link: Link, inputs: int, outputs: int) -> Layer:
    return Layer(**dataclasses.asdict(link), padded_inputs=inputs, padded_outputs=outputs)


def estimate(hardware: Hardware, part: Part) -> Resources:
    """By counting, to keep the search near designs that fit. Yosys has the last word."""
    dsps, luts, banks = 0, _BUS_LUTS, []
    for engine in hardware.engines:
        tables = engine.lanes if engine.activation is None or has_table(engine.activation) else 0
        dsps += engine.depth * engine.columns + 2 * engine.lanes + 4 * tables
        luts += _MULTIPLIER_LUTS * engine.depth * engine.columns + _LANE_LUTS * (engine.lanes + 2 * tables)
        words = engine.depth // WORD_BYTES
        banks += [(words, engine.input_lines), (words * engine.columns, engine.weight_lines), (1, hardware.fifo_words)]
        banks += [(engine.lanes * len(CHANNEL_FIELDS), engine.parameter_lines), (tables, TABLE_ENTRIES // 4)]
    blocks = sum(count * -(-lines // part.block_lines) for count, lines in banks if lines > _LUT_LINES)
    if part.family == "ice40":
        return Resources(luts, 0, 0, 4 * (blocks + 1))  # Its blocks are 16 bits wide, and the bus has queues in them.
    return Resources(0, 0, dsps, blocks)
