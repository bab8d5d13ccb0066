"""The peers: one module for each family of operators."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from measure.bench.peers.patterns import Match, match
from ragtune.operators import Attention, Expression, GroupedMatmul, Linear, Operator
from ragtune.runtime.arrays import Array
from tuner.ops import program_of

FAMILIES = {
    **{kind: kind for kind in ("attention", "linear", "grouped_matmul", "layer_norm", "vgemm")},
    **{kind: kind for kind in ("paged_attention", "moe")},
    "embedding_bag": "bags",
    **dict.fromkeys(("segment_reduce", "segment_softmax"), "segments"),
    **dict.fromkeys(("trmm", "tradd", "trmul"), "triangular"),
    "expression": "general",
}
"""The module for each kind of operator. It has a `(Setting) -> Iterator[Engine]` named after each library."""
EXPRESSION_FAMILIES = (
    "adapter",
    "bags",
    "graph_attention",
    "late_interaction",
    "linear_attention",
    "nearest",
    "pointwise_attention",
    "projected_attention",
    "ranks",
    "running_sum",
    "scatter_add",
    "segments",
    "target_attention",
)
"""Modules that also have `PATTERNS`. An expression that matches none of them gets the general peer."""

BFLOAT16 = "pytorch_bfloat16"
"""It takes part when the operator itself permits less than float32."""
_WITH_BFLOAT16 = ("attention", "linear", "grouped_matmul", "quantized", "moe")
"""The first two of their PyTorch engines take `Setting.dtype`."""

LIBRARIES = {
    "pytorch": ("torch",),
    "onnxruntime": ("onnxruntime", "onnx"),
    "numpy": ("numpy",),
    "scipy": ("scipy",),
    BFLOAT16: ("torch",),
}
"""The packages that each needs."""


def installed() -> list[str]:
    return [name for name, needs in LIBRARIES.items() if all(importlib.util.find_spec(need) for need in needs)]


def family_of(operator: Operator) -> tuple[str, Match | None]:
    """The module that has its peers, and the pattern by which that knows it."""
    if isinstance(operator, Attention) and (operator.cross or operator.window or operator.softcap or operator.lse):
        return "masked_attention", None
    if isinstance(operator, Linear | GroupedMatmul) and operator.weights:
        return "quantized", None
    if isinstance(operator, Expression):
        program = program_of(operator)
        for family in EXPRESSION_FAMILIES:
            for pattern in _module(family).PATTERNS:
                if found := match(pattern, program):
                    return family, found
    return FAMILIES[operator.kind], None


def engines(library: str, operator: Operator, constants: Mapping[str, Array], threads: int) -> list[Engine]:
    family, found = family_of(operator)
    if library == BFLOAT16:
        if family in _WITH_BFLOAT16 and (operator.precision or operator.dtype) in ("bfloat16", "int8"):
            return list(_module(family).pytorch(Setting(operator, constants, threads, "bfloat16")))[:2]
        return []
    make = getattr(_module(family), library, None)
    if make is None:
        return []
    if found is None:
        return list(make(Setting(operator, constants, threads)))
    if found.pattern.builtin:
        operator = found.pattern.builtin(found)
    setting = Setting(operator, _renamed(constants, found), threads, match=found)
    return [_renaming(engine, found) for engine in make(setting)]


def _module(family: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{family}")


def _renamed(arrays: Mapping[str, Array], found: Match) -> dict[str, Array]:
    return {name: arrays[theirs] for name, theirs in found.arguments.items() if theirs in arrays}


def _renaming(engine: Engine, found: Match) -> Engine:
    def prepare(piece: Piece) -> Call:
        return engine.prepare(replace(piece, arrays=_renamed(piece.arrays, found)))

    return replace(engine, prepare=prepare)
