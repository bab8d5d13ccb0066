"""The peers: one module for each family of operators."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Mapping

from measure.bench.peers.engine import Engine, Setting
from measure.bench.peers.projected_attention import computes
from ragtune.operators import Attention, Expression, Operator
from ragtune.runtime.arrays import Array

FAMILIES = {
    **{kind: kind for kind in ("attention", "linear", "grouped_matmul", "layer_norm", "vgemm", "expression")},
    **dict.fromkeys(("segment_reduce", "segment_softmax"), "segments"),
    **dict.fromkeys(("trmm", "tradd", "trmul"), "triangular"),
}
"""The module for each kind of operator. It has a `(Setting) -> Iterator[Engine]` named after each library."""

BFLOAT16 = "pytorch_bfloat16"
"""It takes part when the operator itself permits less than float32."""
_WITH_BFLOAT16 = ("attention", "linear", "grouped_matmul")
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


def engines(library: str, operator: Operator, constants: Mapping[str, Array], threads: int) -> list[Engine]:
    family = FAMILIES[operator.kind]
    if isinstance(operator, Attention) and (operator.cross or operator.window):
        family = "masked_attention"
    if isinstance(operator, Expression) and computes(operator):
        family = "projected_attention"
    module = importlib.import_module(f"{__name__}.{family}")
    if library != BFLOAT16:
        make = getattr(module, library, None)
        return list(make(Setting(operator, constants, threads))) if make else []
    if family in _WITH_BFLOAT16 and (operator.precision or operator.dtype) in ("bfloat16", "int8"):
        return list(module.pytorch(Setting(operator, constants, threads, "bfloat16")))[:2]
    return []
