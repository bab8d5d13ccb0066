"""Subtracting a mean without losing the difference.

A float32 mean of 768 values near 10,000 is off by a few thousandths, which may be more than they differ. So

    x - mean(k, t)    becomes    (x - pivot) - mean(k, t - pivot)

for a pivot near the terms. Both differences are then small and nearly exact, and for equal terms they cancel exactly.
"""

from __future__ import annotations

from dataclasses import replace

from tuner.lowering.algebra import constant_of, extent_of, make, rewrite, substitute
from tuner.lowering.band import window_of
from tuner.lowering.definitions import Symbols, prune, read_of, rebind, value_at
from tuner.ops.ir import Apply, Expr, Index, Number, Read, Reduce, Statement, Tensor, free_indices


def centre(definitions: list[Statement], symbols: Symbols) -> list[Statement]:
    done: dict[str, Statement] = {}
    splits: dict[tuple[str, bool], tuple[Tensor, Tensor]] = {}

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Apply) or node.op != "-" or not isinstance(node.args[1], Read):
            return node
        value, read = node.args[0], _through_copies(node.args[1], done, symbols)
        mean = done[read.tensor].value if read.tensor in done else None
        if not isinstance(mean, Reduce) or mean.op != "mean":
            return node
        own_row = _centres_its_own_row(value, read, mean, symbols) or _is_running(mean, symbols)
        key = read.tensor, own_row
        if key not in splits:
            pivot, rest = _split(symbols.tensors[read.tensor], mean, own_row, symbols)
            done.update({each.target.name: each for each in (pivot, rest)})
            splits[key] = pivot.target, rest.target
        pivot_read, rest_read = (Read(tensor.name, read.subscripts) for tensor in splits[key])
        return make("-", make("-", value, pivot_read), rest_read)

    for definition in definitions:
        value = rewrite(definition.value, rule)
        done[definition.target.name] = Statement(definition.target, value)
    return prune(list(done.values()), symbols)


def _through_copies(read: Read, definitions: dict[str, Statement], symbols: Symbols) -> Read:
    source = definitions.get(read.tensor)
    if source is None or source.target.is_integer or not isinstance(source.value, Read) or symbols.unproven(read):
        return read
    original = value_at(source, read)
    assert isinstance(original, Read)
    return _through_copies(original, definitions, symbols)


def _centres_its_own_row(value: Expr, read: Read, mean: Reduce, symbols: Symbols) -> bool:
    """Whether the value is one of the mean's terms, and those are all of a row of features."""
    if mean.condition is not None or not symbols.dims[mean.index].size:
        return False
    outer = dict(zip(symbols.tensors[read.tensor].dims, read.subscripts, strict=True))
    return any(substitute(mean.term, outer | {mean.index: Index(name)}) == value for name in free_indices(value))


def _is_running(mean: Reduce, symbols: Symbols) -> bool:
    """Whether every row's terms start at the first. With that as their pivot, the mean can still be a scan."""
    window = mean.condition and window_of(mean.condition, mean.index)
    if not window or window.first or not window.last or window.row not in symbols.dims:
        return False
    return constant_of(window.last) == 0 and extent_of(symbols.dims[window.row]) == extent_of(symbols.dims[mean.index])


def _split(target: Tensor, mean: Reduce, own_row: bool, symbols: Symbols) -> tuple[Statement, Statement]:
    """The pivot, and the mean of what is left.

    A row's first term takes no pass to find. If it is an outlier, the centred row holds it too, and the error is
    small beside it. Elsewhere the pivot is the plain mean.
    """
    pivot, rest = (symbols.fresh_tensor(target.name, target.dims) for _ in range(2))
    near = substitute(mean.term, {mean.index: Number(0)}) if own_row else rebind(mean, symbols)
    left = replace(mean, term=make("-", mean.term, read_of(pivot)))
    return Statement(pivot, near), Statement(rest, rebind(left, symbols))
