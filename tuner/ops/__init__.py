"""Operators as ragged expressions, and their float64 reference. Nothing here loads the compiler."""

from tuner.ops.builtin import program_of

__all__ = ["program_of"]
