"""The choices that decide which stages a program's definitions become."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tuner.ops.ir import Dim

Recompute = Literal["never", "once", "always"]
Product = Literal["auto", "tiles", "loops"]


@dataclass(frozen=True)
class Structure:
    epilogues: bool = True
    transpose: bool = False
    recompute: Recompute = "once"
    """A pointwise tensor is computed in its readers: never, if that computes each element once, or always."""
    chains: bool = False
    """Whether two products with a pointwise term between them become one stage, as they do around a softmax."""
    folds: bool = False
    """Whether a reduction of a product runs on its tiles."""
    few_rows: int = 0
    """A product with fewer rows or columns than this is thin: copying an operand would cost more than multiplying."""
    short: frozenset[str] = frozenset()
    """The offsets whose lengths are below `few_rows`."""
    products: tuple[tuple[str, Product], ...] = ()
    """By statement: whether its products get register tiles or plain loops, thin or not."""

    def is_few(self, dim: Dim) -> bool:
        return dim.size < self.few_rows if dim.size else dim.offsets in self.short and not dim.block

    def product_of(self, tensor: str) -> Product:
        return dict(self.products).get(statement_of(tensor), "auto")


def statement_of(tensor: str) -> str:
    """The name of the user's tensor that this one helps to compute."""
    return tensor.partition("'")[0]
