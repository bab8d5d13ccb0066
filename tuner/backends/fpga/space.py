"""The knobs: those of the hardware, and those of the schedule on it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from ragtune.errors import InputError
from tuner.backends.fpga.chains import Chain
from tuner.backends.fpga.parts import Part
from tuner.backends.fpga.plan import LANES, design_of, estimate
from tuner.space import Knob, KnobValue, Schedule, Space

_DEPTHS = (8, 16, 32)
_COLUMNS = (1, 2, 4, 6, 8, 12, 16, 24, 32)
_LINES = (512, 1024, 2048, 4096, 8192)
_TILING = (
    Knob("tile_rows", (4, 8, 16, 32, 64, 128, 256), 32, "the most rows in a tile"),
    Knob("tile_columns", (16, 32, 64, 128, 256, 512), 64, "the most output channels in a tile"),
    Knob("outer", ("columns", "rows"), "columns", "the outer loop, whose operand is loaded once"),
    Knob("overlap", (False, True), True, "halve the buffers, and load one half while the other is in use"),
)
_PACK = Knob("pack", (False, True), True, "let a tile hold rows of several segments")


def hardware_knobs(schedule: Mapping[str, KnobValue]) -> dict[str, KnobValue]:
    """Fix these, and other layers are tuned on the same hardware."""
    return {name: value for name, value in schedule.items() if name not in {knob.name for knob in (*_TILING, _PACK)}}


@functools.lru_cache(maxsize=64)
def space_of(chain: Chain, part: Part) -> Space:
    def objection(schedule: Schedule) -> str | None:
        try:
            over = estimate(design_of(chain, schedule, part).hardware, part).beyond(part.room)
        except InputError as error:
            return str(error)
        return over and f"it needs {over} on the {part.name}"

    knobs = _dataflow_knobs(chain, part) if chain.streams else _array_knobs(chain, part)
    space = Space(knobs, objection, code_key=lambda schedule: design_of(chain, schedule, part))
    try:
        return space.fix({})  # It moves the default to a design that fits.
    except InputError:
        reason = f"no design for this operator fits: with the default knobs, {objection(space.default)}"
        if chain.streams:
            reason += ". A chain's weights stay on chip: take a larger part, or tune each layer as a linear"
        raise InputError(reason) from None


def _grid(part: Part, columns: int, suffix: str = "") -> tuple[Knob, Knob]:
    choices = tuple(count for count in _COLUMNS if count * _DEPTHS[0] <= max(part.room.dsps, 16))
    return (
        Knob(f"depth{suffix}", _DEPTHS, 8, "input channels multiplied in a cycle"),
        Knob(f"columns{suffix}", choices, columns, "output channels summed in a cycle"),
    )


def _array_knobs(chain: Chain, part: Part) -> tuple[Knob, ...]:
    lines: tuple[int, ...]
    if part.room.dsps:
        lines, inputs, weights, columns = _LINES, 2048, 1024, 8 if part.room.dsps > 100 else 4
    else:
        lines, inputs, weights, columns = (256, 512, 1024), 256, 256, 1
    return (
        *_grid(part, columns),
        Knob("lanes", LANES, 1, "results requantised in a cycle"),
        Knob("input_lines", lines, inputs, "the input buffer, in lines of depth bytes"),
        Knob("weight_lines", lines, weights, "the weight buffer, in lines of depth × columns bytes"),
        *_TILING,
        *(() if chain.grouped else (_PACK,)),
    )


def _dataflow_knobs(chain: Chain, part: Part) -> tuple[Knob, ...]:
    columns = next((count for count in (4, 2) if len(chain.links) * (8 * count + 6) <= part.room.dsps), 1)
    folds = [
        replace(knob, help=f"layer {at}: {knob.help}")
        for at in range(len(chain.links))
        for knob in _grid(part, columns, str(at))
    ]
    return (*folds, Knob("fifo_words", (4, 16, 64, 512), 16, "the FIFO before each stage, in words of 8 bytes"))
