"""Integers in C, where a signed overflow is undefined. A compiler that met one could drop the test of a subscript."""

from __future__ import annotations

from collections.abc import Callable

from tuner.backends.codegen.tir import Value, position


def wrapping(arithmetic: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    """Of two int64."""
    return arithmetic(x.cast("uint64"), y.cast("uint64")).cast("int64")


def lowest() -> Value:
    """C has no literal for it."""
    return position(1 - 2**63, "int64") - 1
