"""Sharing a long reduction among blocks. Each stores its part, and plain loops then merge the parts in order."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tuner.lowering.algebra import make, substitute, swap
from tuner.lowering.definitions import Symbols, read_of
from tuner.lowering.stages import TOTAL, Contraction, Loops, SoftmaxContraction, Stage
from tuner.ops.ir import Dim, Expr, Index, Number, Reduce, Tensor

_SHORTEST = 1024
"""Of a reduction with a fixed size that is worth splitting."""
_PART = "@part"


@dataclass(frozen=True, kw_only=True)
class PartialSoftmax(SoftmaxContraction):
    """Its total is not divided by the denominator. That is stored beside it, with the maximum."""

    maxima: Tensor
    denominators: Tensor

    @property
    def targets(self) -> tuple[Tensor, ...]:
        return self.target, self.maxima, self.denominators


def can_split(stage: Stage, symbols: Symbols) -> bool:
    """Under a condition, what is not a sum would need each part's count of terms too."""
    if isinstance(stage, Loops):
        if not stage.reduction or (stage.reduction.condition and stage.reduction.op not in ("sum", "int_sum")):
            return False
    elif not isinstance(stage, Contraction | SoftmaxContraction):
        return False
    dim = symbols.dims[stage.reduced[0]]
    is_long = dim.ragged or (dim.size or dim.typical or 0) >= _SHORTEST
    return is_long and not any(symbols.dims[name].upto for name in stage.target.dims)


def split(stage: Stage, parts: int, symbols: Symbols) -> list[Stage]:
    """The first stage's target has the parts' index first."""
    symbols.dims[_PART] = Dim(_PART, size=parts)
    part, target = symbols.fresh_index(_PART), stage.target

    def fresh(*dims: str, dtype: str = "float32") -> Tensor:
        return symbols.fresh_tensor(target.name, dims, dtype=dtype)

    def over_parts(op: str, term: Expr) -> Reduce:
        index = symbols.fresh_index(_PART)
        return Reduce(op, index, substitute(term, {part: Index(index)}))

    if not isinstance(stage, SoftmaxContraction):
        op = stage.reduction.op if isinstance(stage, Loops) and stage.reduction else "sum"
        partial = fresh(part, *target.dims, dtype="int64" if op.startswith("int_") else "float32")
        merging = over_parts("sum" if op == "mean" else op, read_of(partial))
        return [replace(stage, target=partial, value=TOTAL), Loops(target, stage.value, merging)]

    rows = [name for name in target.dims if name != stage.values.index]
    partial, maxima, denominators = fresh(part, *target.dims), fresh(part, *rows), fresh(part, *rows)
    maximum, denominator = fresh(*rows), fresh(*rows)
    rescale = make("exp", make("-", read_of(maxima), read_of(maximum)))
    mixed = make("where", make("==", read_of(denominator), 0), Number(0.0), make("/", TOTAL, read_of(denominator)))
    operands = stage.queries, stage.keys, stage.values
    stages: list[Stage] = [
        PartialSoftmax(
            partial, TOTAL, *operands, stage.score, stage.condition, maxima=maxima, denominators=denominators
        ),
        Loops(maximum, TOTAL, over_parts("max", read_of(maxima))),
        Loops(denominator, TOTAL, over_parts("sum", make("*", read_of(denominators), rescale))),
    ]
    if stage.log_total:
        stages.append(Loops(stage.log_total, make("+", read_of(maximum), make("log", read_of(denominator)))))
    merging = over_parts("sum", make("*", read_of(partial), rescale))
    return [*stages, Loops(target, swap(stage.value, TOTAL, mixed), merging)]
