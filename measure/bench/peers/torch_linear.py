"""PyTorch's matrix products with packed weights: the operators that its own compiler picks."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]

_FUSED = {
    "none": ("none", ""),
    "relu": ("relu", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "silu": ("swish", ""),
}
ACTIVATIONS: dict[str, Product] = {
    "none": lambda y: y,
    "relu": torch.relu_,
    "gelu": torch.ops.aten.gelu_.default,
    "gelu_tanh": functools.partial(torch.ops.aten.gelu_.default, approximate="tanh"),
    "silu": functools.partial(torch.nn.functional.silu, inplace=True),
}


class TorchWeights:
    def __init__(self, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> None:
        self._weight, self._bias, self._activation = weight, bias, activation
        self._mkl_weight = functools.cache(lambda rows: torch.ops.mkl._mkl_reorder_linear_weight(weight, rows))

    def plain(self, rows: int) -> Product:
        weight, bias, activate = self._weight, self._bias, ACTIVATIONS[self._activation]
        return lambda x: activate(torch.nn.functional.linear(x, weight, bias))

    def onednn(self, rows: int) -> Product:
        """The activation is fused into the product."""
        packed, bias, (name, algorithm) = self._onednn_weight, self._bias, _FUSED[self._activation]
        product = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: product(x, packed, bias, name, [], algorithm)

    def mkl(self, rows: int) -> Product:
        """MKL packs for one row count. Real traffic would pack again and again; here that is free."""
        weight, bias, activate = self._weight, self._bias, ACTIVATIONS[self._activation]
        packed, product = self._mkl_weight(rows), torch.ops.mkl._mkl_linear.default
        return lambda x: activate(product(x, packed, weight, bias, rows))

    def mkl_for_any_rows(self) -> Product:
        """For rows that are known only during the call. MKL also takes weights that it packed for another count."""
        weight, bias, activate = self._weight, self._bias, ACTIVATIONS[self._activation]
        packed, product = self._mkl_weight(64), torch.ops.mkl._mkl_linear.default
        return lambda x: activate(product(x, packed, weight, bias, len(x)))

    @functools.cached_property
    def _onednn_weight(self) -> Tensor:
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(self._weight, 256)
        return packed
