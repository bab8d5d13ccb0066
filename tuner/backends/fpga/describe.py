"""A design, as text for people."""

from __future__ import annotations

from ragtune.runtime.fpga.image import Design, Engine, Layer
from tuner.backends.outline import Line, indented


def describe_design(design: Design) -> str:
    hardware, tiling = design.hardware, design.tiling
    lines: list[Line] = [(0, f"{hardware.architecture} of {hardware.multipliers} multipliers")]
    if tiling is None:
        lines.append((0, f"all at once, with a FIFO of {hardware.fifo_words} words before each stage:"))
        for at, (layer, engine) in enumerate(zip(design.layers, hardware.engines, strict=True)):
            lines.append((1, f"stage {at}, with {layer.weight} on chip: for each row"))
            lines += _grid_lines(2, layer, engine)
        return indented(lines)
    rows = f"for each {tiling.rows} rows of {'the batch' if tiling.pack else 'a segment'}"
    columns = f"for each {tiling.columns} of {design.layers[0].padded_outputs} output channels"
    loops = ["for each group"] * design.grouped + ([rows, columns] if tiling.outer == "rows" else [columns, rows])
    lines += [
        *enumerate(loops),
        (len(loops), f"load weights into 1 of {tiling.weight_slots} slots, unless one has them"),
    ]
    lines += [
        (len(loops), f"load inputs into 1 of {tiling.input_slots} slots, unless one has them"),
        (len(loops), "for each row"),
    ]
    return indented([*lines, *_grid_lines(len(loops) + 1, design.layers[0], hardware.engines[0])])


def _grid_lines(depth: int, layer: Layer, engine: Engine) -> list[Line]:
    finish = [*(["add the bias"] if layer.bias else []), *([layer.activation] if layer.activation != "none" else [])]
    return [
        (depth, f"for each {engine.columns} output channels"),
        (depth + 1, f"for each {engine.depth} of {layer.padded_inputs} input channels: multiply and add, in one cycle"),
        (depth + 1, f"{', '.join([*finish, 'requantise'])}: {engine.lanes} in a cycle"),
    ]
