"""The language's functions, reductions and ranks in PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tuner.ops.ir import LARGEST_WHOLE

_Function = Callable[..., Tensor]
_INT64 = torch.iinfo(torch.int64)


def _whole(values: Tensor) -> Tensor:
    return values.floor().nan_to_num_(-LARGEST_WHOLE).clamp_(-LARGEST_WHOLE, LARGEST_WHOLE).long()


def _unless_by_zero(divide: _Function, dividend: Tensor, divisor: Tensor) -> Tensor:
    is_zero = divisor == 0
    return divide(dividend, divisor + is_zero).masked_fill_(is_zero, 0)


FUNCTIONS: dict[str, _Function] = {
    "+": torch.add, "-": torch.sub, "*": torch.mul, "/": torch.div, "//": torch.floor_divide, "%": torch.remainder,
    "<": torch.lt, "<=": torch.le, ">": torch.gt, ">=": torch.ge, "==": torch.eq, "!=": torch.ne,
    "and": torch.logical_and, "or": torch.logical_or, "not": torch.logical_not, "neg": torch.neg, "abs": torch.abs,
    "exp": torch.exp, "log": torch.log, "sqrt": torch.sqrt, "tanh": torch.tanh, "erf": torch.erf,
    "maximum": torch.maximum, "minimum": torch.minimum, "where": torch.where,
    "sin": torch.sin, "cos": torch.cos, "floor": torch.floor, "pow": torch.pow, "int": _whole,
    "sigmoid": torch.sigmoid, "silu": torch.nn.functional.silu, "gelu": torch.nn.functional.gelu,
}  # fmt: skip
INTEGER_DIVISIONS: dict[str, _Function] = {op: functools.partial(_unless_by_zero, FUNCTIONS[op]) for op in ("//", "%")}
"""For a divisor that may be 0."""
FOLDS: dict[str, tuple[_Function, float]] = {
    "sum": (torch.sum, 0.0),
    "mean": (torch.sum, 0.0),
    "max": (torch.amax, -torch.inf),
    "min": (torch.amin, torch.inf),
    "logsumexp": (torch.logsumexp, -torch.inf),
    "int_sum": (torch.sum, 0),
    "int_max": (torch.amax, _INT64.min),
    "int_min": (torch.amin, _INT64.max),
}
"""Each with the term that changes nothing."""


def least_of(is_integer: bool) -> float:
    return FOLDS["int_max" if is_integer else "max"][1]


def ranked(terms: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor]:
    """The largest terms and their places. If there are fewer than `count`, the last repeats.

    It sorts, since `topk` does not take the first of equal terms.
    """
    if count == 1:
        values, places = terms.max(axis, keepdim=True)
        return values, places
    values, places = terms.sort(dim=axis, descending=True, stable=True)
    ranks = torch.arange(count).clamp_(max=terms.shape[axis] - 1)
    return values.index_select(axis, ranks), places.index_select(axis, ranks)
