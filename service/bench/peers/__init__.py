"""The peers: one module for each family of operators."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ragtune.operators import Operator
from service.bench.layouts import Array, Piece

FAMILIES = {"attention": "attention", "linear": "linear", "grouped_matmul": "grouped_matmul"}
"""The module for each kind of operator. It has `pytorch`, `onnxruntime` or `numpy`: `(Setting) -> list[Engine]`."""

LIBRARIES = {"pytorch": ("torch",), "onnxruntime": ("onnxruntime", "onnx"), "numpy": ("numpy",)}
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


def installed() -> list[str]:
    return [name for name, needs in LIBRARIES.items() if all(importlib.util.find_spec(need) for need in needs)]


def engines(library: str, operator: Operator, constants: Mapping[str, Array], threads: int) -> list[Engine]:
    if operator.kind not in FAMILIES:
        return []
    make = getattr(importlib.import_module(f"{__name__}.{FAMILIES[operator.kind]}"), library, None)
    return list(make(Setting(operator, constants, threads))) if make else []
