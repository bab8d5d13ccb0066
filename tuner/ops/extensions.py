"""The parts of the language that a back end may lack, in words for its refusal.

Every back end may count on the rest: tensors of the operator's dtype, plain indices, one result, and arithmetic and
reductions on those.
"""

from __future__ import annotations

from collections.abc import Iterator

from ragtune.operators import Operator
from tuner.ops.builtin import program_of
from tuner.ops.ir import Apply, Expr, Rank, Reduce, Scatter, Tensor

_FUNCTIONS = ("sin", "cos", "floor", "pow", "sigmoid", "silu", "gelu", "int")


def extensions_of(operator: Operator) -> list[str]:
    """Those that it uses, each once. Intermediates of integers are not among them: `m[i,j] = j <= i` is one."""
    program = program_of(operator)
    found = [words for tensor in program.arguments for words in _of_argument(tensor, operator.dtype)]
    if program.returns_tuple or len(program.outputs) > 1:
        found.append(f"a tuple of outputs ({', '.join(program.outputs)})")
    found += filter(None, map(_of_term, program.nodes()))
    return list(dict.fromkeys(found))


def _of_argument(tensor: Tensor, usual_dtype: str) -> Iterator[str]:
    if tensor.dtype != usual_dtype and not tensor.index_into:
        dtype = f"int{tensor.bits}" if tensor.bits else tensor.dtype
        yield f"a tensor with its own dtype ({tensor.name} is {dtype})"
    if tensor.skip is not None:
        yield f"skipped indices ({tensor.name})"
    if tensor.pages:
        yield f"a table of pages ({tensor.name})"


def _of_term(node: Expr) -> str | None:
    match node:
        case Scatter():
            return "scatter-add" if node.adds else "a write in place"
        case Rank():
            return node.op if node.rank else "argmax or argmin"
        case Reduce(op="logsumexp"):
            return node.op
        case Apply() if node.op in _FUNCTIONS:
            return f"the function {node.op}"
    return None
