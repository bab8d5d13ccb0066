"""The ragged loop nest: which stages share a loop, how it is cut into pieces, and what is launched together.

for launch in launches:                  # a barrier follows each
    for group in launch:                 # side by side
        for segment in batch:            # or once, over all tokens
            for piece in group.splits:   # pieces are independent, and are shared among threads
                for stage in group.stages: ...
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tuner.lowering.algebra import coefficient, rewrite
from tuner.lowering.definitions import Route, Symbols
from tuner.lowering.stages import (
    PRODUCT,
    TOTAL,
    Contraction,
    Loops,
    Scan,
    Scattering,
    Selection,
    SoftmaxContraction,
    Sort,
    Stage,
)
from tuner.ops.ir import SEGMENT, Apply, Dim, Expr, Index, Length, Read, free_indices, walk

Fusion = Literal["none", "rows", "segment"]
Step = Literal["still", "contiguous", "scattered"]


@dataclass(frozen=True)
class Group:
    stages: tuple[Stage, ...]
    splits: tuple[str, ...]
    """Indices that every stage can be cut along, with no piece reading another's results."""
    over_tokens: bool = False
    """The batch is run as one long segment."""

    @property
    def targets(self) -> set[str]:
        return {tensor.name for stage in self.stages for tensor in stage.targets}

    @property
    def scattering(self) -> Scattering | None:
        """Its one stage, if all segments add into that one's target. Threads then share the target."""
        stage = self.stages[0]
        return stage if isinstance(stage, Scattering) and stage.target.batch_wide else None

    @property
    def sources(self) -> set[str]:
        return {read.tensor for stage in self.stages for read in stage.reads}


@dataclass(frozen=True, eq=False)
class Nest:
    symbols: Symbols
    launches: tuple[tuple[Group, ...], ...]
    short: frozenset[str] = frozenset()
    """The offsets whose lengths are known to be small."""
    _steps: dict[tuple[Read, str], Step] = field(default_factory=dict, init=False, repr=False)

    @property
    def groups(self) -> list[Group]:
        return [group for launch in self.launches for group in launch]

    @property
    def stages(self) -> list[Stage]:
        return [stage for group in self.groups for stage in group.stages]

    @property
    def is_linear(self) -> bool:
        """Whether a segment's work is in proportion to its length."""

        def degree(stage: Stage) -> int:
            scans = isinstance(stage, Loops) and isinstance(stage.reduction, Scan)
            dims = (self.symbols.dims[name] for name in (stage.target.dims if scans else stage.indices))
            return sum(dim.unbounded and dim.offsets not in self.short for dim in dims)

        return all(degree(stage) <= 1 for stage in self.stages)

    def private(self, group: Group) -> set[str]:
        """The intermediates that only this group sees. They need room for one piece, not for the batch."""
        elsewhere = {name for other in self.groups if other is not group for name in other.sources}
        own = set() if _spans_segments(group.stages[0]) else group.targets - elsewhere
        return {name for name in own if not self.symbols.is_argument(name)}

    def route_of(self, group: Group) -> Route | None:
        """If the group runs on sorted rows, a key at a time, in place of the batch's segments."""
        return self.symbols.route_of(group.stages[0].target)

    def stored_order(self, name: str) -> list[int]:
        """A tensor's axes, outermost first. An intermediate is laid out to suit the tile that writes it."""
        dims = self.symbols.tensors[name].dims
        stage = next((stage for stage in self.stages if stage.target.name == name), None)
        tiled = isinstance(stage, Contraction) and not stage.fold and not self.symbols.is_argument(name)
        tiled = tiled and name not in self.symbols.row_major
        last = stage.columns.index if tiled and isinstance(stage, Contraction) else None
        outer = [at for at, dim in enumerate(dims) if dim != last]
        return outer + [at for at, dim in enumerate(dims) if dim == last]

    def stored_dims(self, name: str) -> list[Dim]:
        return [self.symbols.dims[self.symbols.tensors[name].dims[at]] for at in self.stored_order(name)]

    def step(self, read: Read, index: str) -> Step:
        """How a read moves through memory as the index grows."""
        if (read, index) not in self._steps:
            self._steps[read, index] = self._step(read, index)
        return self._steps[read, index]

    def _step(self, read: Read, index: str) -> Step:
        moving = [at for at, subscript in enumerate(read.subscripts) if index in free_indices(subscript)]
        if not moving:
            return "still"
        order, dims = self.stored_order(read.tensor), self.symbols.tensors[read.tensor].dims
        inner = order[order.index(moving[0]) + 1 :]
        dense = len(moving) == 1 and all(self.symbols.dims[dims[at]].size == 1 for at in inner)
        return "contiguous" if dense and coefficient(read.subscripts[moving[0]], index) == 1 else "scattered"


def build_nest(symbols: Symbols, stages: Sequence[Stage], fusion: Fusion, *, tokens: bool, side_by_side: bool) -> Nest:
    groups: list[Group] = []
    for stage in stages:
        joined = _joined(groups[-1], stage, symbols, fusion) if groups else None
        if joined:
            groups[-1] = joined
        else:
            once = _spans_segments(stage) and not isinstance(stage, Scattering)
            groups.append(Group((stage,), _splits_of(stage, symbols), once))
    launches: list[list[Group]] = []
    for group in groups:
        needs = [n for n, launch in enumerate(launches) if any(other.targets & group.sources for other in launch)]
        level = max(needs, default=-1) + 1 if side_by_side else len(launches)
        if level == len(launches):
            launches.append([])
        launches[level].append(group)
    nest = Nest(symbols, tuple(map(tuple, launches)))
    if not tokens:
        return nest
    marked = (
        tuple(replace(g, over_tokens=g.over_tokens or _ignores_segments(g, nest)) for g in launch)
        for launch in launches
    )
    return Nest(symbols, tuple(marked))


def _spans_segments(stage: Stage) -> bool:
    return stage.target.batch_wide or isinstance(stage, Sort)


def _splits_of(stage: Stage, symbols: Symbols) -> tuple[str, ...]:
    if isinstance(stage, Scattering | Sort):
        return ()
    whole = stage.values.index if isinstance(stage, SoftmaxContraction) else None
    if isinstance(stage, Selection):
        whole = stage.rank.rank
    if isinstance(stage, Loops) and isinstance(stage.reduction, Scan) and not stage.reduction.window.width:
        whole = stage.reduction.window.row
    dims = (symbols.dims[name] for name in stage.target.dims)
    return tuple(dim.name for dim in dims if dim.name != whole and not dim.upto and not dim.within)


def _joined(group: Group, stage: Stage, symbols: Symbols, fusion: Fusion) -> Group | None:
    first = group.stages[0]
    if (
        _spans_segments(first)
        or _spans_segments(stage)
        or symbols.route_of(first.target) != symbols.route_of(stage.target)
    ):
        return None
    inside = [read for read in stage.reads if read.tensor in group.targets]

    def own_piece(name: str) -> bool:
        return all(read.subscripts[symbols.tensors[read.tensor].dims.index(name)] == Index(name) for read in inside)

    def is_square(name: str) -> bool:
        dims = [symbols.dims[each] for each in symbols.tensors[name].dims]
        return not symbols.is_argument(name) and sum(dim.ragged and not dim.block for dim in dims) > 1

    splits = tuple(name for name in group.splits if name in _splits_of(stage, symbols) and own_piece(name))
    by_rows = any(symbols.dims[name].ragged for name in splits)
    if _would_undo_a_split(group, stage, symbols):
        allowed = False
    elif symbols.route_of(stage.target):  # One key may have all the rows, so threads must be able to share them.
        allowed = fusion != "none" and splits == group.splits
    elif any(map(is_square, group.targets)):
        # Whatever the schedule, memory stays linear in the length if it can: such a tensor lives a few rows at a time.
        needed = any(is_square(read.tensor) for read in inside)
        allowed = by_rows or (needed and fusion != "none" and bool(splits))
    else:
        allowed = fusion == "segment" or (fusion == "rows" and bool(splits))
    return Group((*group.stages, stage), splits) if allowed else None


def _would_undo_a_split(group: Group, stage: Stage, symbols: Symbols) -> bool:
    """Threads share the blocks of a split reduction, so work on a segment's rows stays apart from the merge."""

    def has_blocks(names: Iterable[str]) -> bool:
        return any(symbols.dims[name].counts_blocks for name in names)

    if has_blocks(group.splits):
        return not has_blocks(stage.target.dims)
    indices = [symbols.dims[name] for name in stage.indices]
    merges = any(has_blocks(each.reduced) and not has_blocks(each.target.dims) for each in group.stages)
    if merges:
        merged = {symbols.dims[name].offsets for each in group.stages for name in each.reduced}
        return any(dim.ragged and dim.offsets in merged and not dim.counts_blocks for dim in indices)
    return any(dim.within for dim in indices) and not any(has_blocks(each.target.dims) for each in group.stages)


def _ignores_segments(group: Group, nest: Nest) -> bool:
    """Whether each token is computed alone, so that the loops over segments and over tokens can be one."""
    symbols = nest.symbols
    indices = {name for stage in group.stages for name in stage.indices}
    ragged = [name for name in indices if symbols.dims[name].ragged]
    if len(ragged) != 1 or ragged[0] not in group.splits or symbols.dims[ragged[0]].block or nest.route_of(group):
        return False
    token = Index(ragged[0])

    def is_packed(name: str) -> bool:
        dims = nest.stored_dims(name)
        into = symbols.tensors[name].index_into
        local = into is not None and symbols.dims[into].ragged and into not in symbols.routes
        ragged_axes = [axis for axis, dim in enumerate(dims) if dim.ragged]
        return ragged_axes == [0] and not local

    def hide_token(node: Expr) -> Expr:
        if isinstance(node, Read) and node.subscripts[:1] == (token,) and is_packed(node.tensor):
            first = symbols.tensors[node.tensor].dims[0]
            return Apply("@packed", node.subscripts[1:]) if symbols.dims[first].ragged else node
        return node

    def sees_segment(node: Expr) -> bool:
        if isinstance(node, Read):
            return node not in (TOTAL, PRODUCT) and not symbols.is_shared(node.tensor)
        return node in (token, Index(SEGMENT)) or (isinstance(node, Length) and symbols.dims[node.dim].ragged)

    terms = [rewrite(term, hide_token) for stage in group.stages for term in stage.terms]
    return all(map(is_packed, group.targets)) and not any(sees_segment(node) for term in terms for node in walk(term))
