"""The peers: one module for each family of operators."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ragtune.operators import Attention, Expression, Operator
from ragtune.runtime.arrays import Array
from service.bench.layouts import Piece

FAMILIES = {
    **{kind: kind for kind in ("attention", "linear", "grouped_matmul", "layer_norm", "vgemm", "expression")},
    **dict.fromkeys(("segment_reduce", "segment_softmax"), "segments"),
    **dict.fromkeys(("trmm", "tradd", "trmul"), "triangular"),
}
"""The module for each kind of operator. It has a `(Setting) -> Iterator[Engine]` named after each library."""

BFLOAT16 = "pytorch_bfloat16"
"""It takes part when the operator itself permits less than float32."""

LIBRARIES = {
    "pytorch": ("torch",),
    "onnxruntime": ("onnxruntime", "onnx"),
    "numpy": ("numpy",),
    "scipy": ("scipy",),
    BFLOAT16: ("torch",),
}
"""The packages that each needs."""

Call = Callable[[], Any]


@dataclass(frozen=True)
class Setting:
    operator: Any
    constants: Mapping[str, Array]
    threads: int


@dataclass(frozen=True)
class Engine:
    """One way for a library to compute the operator."""

    name: str
    layouts: tuple[str, ...]
    """The likely best first: when calls are slow, an engine that loses there is not tried on the rest."""
    prepare: Callable[[Piece], Call]
    """Untimed. The call that it returns is timed, and gives an array with the piece's leading dimensions."""
    scratch_bytes: Callable[[int, int], int] = lambda sequences, longest: 0
    """For a piece, if that can dwarf its inputs."""


def spans(offsets: Array) -> list[slice]:
    return [slice(start, stop) for start, stop in itertools.pairwise(offsets.tolist())]


def installed() -> list[str]:
    return [name for name, needs in LIBRARIES.items() if all(importlib.util.find_spec(need) for need in needs)]


def engines(library: str, operator: Operator, constants: Mapping[str, Array], threads: int) -> list[Engine]:
    if library == BFLOAT16 and (operator.precision or operator.dtype) not in ("bfloat16", "int8"):
        return []
    family = FAMILIES[operator.kind]
    if isinstance(operator, Attention) and (operator.cross or operator.window):
        family = "masked_attention"
    if isinstance(operator, Expression):
        from service.bench.peers.projected_attention import computes

        family = "projected_attention" if computes(operator) else family
    make = getattr(importlib.import_module(f"{__name__}.{family}"), library, None)
    return list(make(Setting(operator, constants, threads))) if make else []
