"""A design, as text for people."""

from __future__ import annotations

from ragtune.runtime.executors.fpga.image import Design, Engine, Layer

Line = tuple[int, str]
"""A depth, and its text."""


def describe_design(design: Design) -> str:
    return "\n".join("  " * depth + text for depth, text in _lines(design))


def _lines(design: Design) -> list[Line]:
    hardware, tiling = design.hardware, design.tiling
    lines: list[Line] = [(0, f"{hardware.architecture} of {hardware.multipliers} multipliers")]
    if tiling is None:
        lines.append((0, f"all at once, with a FIFO of {hardware.fifo_words} words before each stage:"))
        for at, (layer, engine) in enumerate(zip(design.layers, hardware.engines, strict=True)):
            lines.append((1, f"stage {at}, with {layer.weight} on chip: for each row"))
            lines += _grid_lines(2, layer, engine)
        return lines
    rows = f"for each {tiling.rows} rows of {'the batch' if tiling.pack else 'a segment'}"
    columns = f"for each {tiling.columns} of {design.layers[0].padded_outputs} output channels"
    loops = [rows, columns] if tiling.outer == "rows" else [columns, rows]
    if design.grouped:
        loops.insert(0, "for each group")
    depth = len(loops)
    lines += [
        *enumerate(loops),
        (depth, f"load weights into 1 of {tiling.weight_slots} slots, unless one has them"),
        (depth, f"load inputs into 1 of {tiling.input_slots} slots, unless one has them"),
        (depth, "for each row"),
        *_grid_lines(depth + 1, design.layers[0], hardware.engines[0]),
    ]
    return lines


def _grid_lines(depth: int, layer: Layer, engine: Engine) -> list[Line]:
    finish = [*(["add the bias"] if layer.bias else []), *([layer.activation] if layer.activation != "none" else [])]
    return [
        (depth, f"for each {engine.columns} output channels"),
        (depth + 1, f"for each {engine.depth} of {layer.padded_inputs} input channels: multiply and add, in one cycle"),
        (depth + 1, f"{', '.join([*finish, 'requantise'])}: {engine.lanes} in a cycle"),
    ]
