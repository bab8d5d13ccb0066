"""Operators and their attributes, in the manner of NNVM. A module in `ops/` registers them, and passes look them up.

| Attribute | Value | Read by |
|---|---|---|
| `infer` | `(node, input types) -> type` | type inference |
| `evaluate` | `(node, arrays, offsets) -> array`, in NumPy | constant folding, the reference |
| `pattern` | a `Pattern` | fusion |
| `express` | `(writer, node) -> None`, which writes statements | lowering to an expression |
| `cheapest` | the lowest precision that it gains from, if any | the compiler |
| `longest` | `(node, input types) -> int or None`: a limit on a sequence's length | the compiler |

A pass may read attributes of its own.
"""

from __future__ import annotations

import enum
import functools
import importlib
import pkgutil
from collections.abc import Sequence
from typing import Any

from tuner.graph.ir import Node, Type


class Pattern(enum.Enum):
    ELEMENTWISE = "elementwise"
    """With broadcasting."""
    VIEW = "view"
    """Picks or renames the elements of one tensor, and computes nothing."""
    INJECTIVE = "injective"
    """Each element is a copy of one input element."""
    SHUFFLE = "shuffle"
    """Each element is computed from a few elements of its row."""
    ROW_REDUCTION = "row reduction"
    """Combines elements of one row."""
    ANCHOR = "anchor"
    """The heavy part of a kernel. A kernel has at most one, and what follows it can be fused on."""
    ROOT = "root"
    """Like an anchor, but nothing is fused after it."""
    OPAQUE = "opaque"
    """A kernel already."""
    TUPLE = "tuple"
    PRELUDE = "prelude"
    """The runtime computes it once a batch, before any kernel."""


_ATTRIBUTES: dict[str, dict[str, Any]] = {}


def register(op: str, **attributes: Any) -> None:
    """Add an operator, or more attributes to one."""
    known = _ATTRIBUTES.setdefault(op, {})
    if twice := known.keys() & attributes.keys():
        raise ValueError(f"{op} already has {', '.join(sorted(twice))}")
    known.update(attributes)


def find(op: str, name: str) -> Any:
    """The attribute, or None."""
    import_all("tuner.graph.ops")
    return _ATTRIBUTES.get(op, {}).get(name)


def attribute(node: Node, name: str) -> Any:
    if (value := find(node.op, name)) is None:
        known = node.op in _ATTRIBUTES
        raise node.refusal("it cannot be compiled over packed tokens" if known else "this operator is not supported")
    return value


def type_of(node: Node, inputs: Sequence[Type]) -> Type:
    kind: Type = attribute(node, "infer")(node, inputs)
    return kind


@functools.cache
def import_all(package: str) -> None:
    """Modules register what they hold, so a new one is listed nowhere."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
