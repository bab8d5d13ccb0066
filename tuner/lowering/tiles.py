"""The tile IR: a loop nest with every size settled, down to operations on whole blocks.

    for i by 192:                       Loop
      for k by 512:                     Loop
        pack x[i,k]                     Load
        read w[n,k]                     Load
        total += x[i,k] * w[n,k]        Dot
          out[i,n] = total              Store

An operation acts on the current block of each index, which the innermost loop over that index gives. With no such
loop, the block is the whole piece. A back end subclasses the nodes to say how its device carries them out.

Emitters see this and not the schedule, so equal IR means equal code. Features and descriptions are read from it too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tuner.lowering.algebra import swap
from tuner.lowering.definitions import read_of
from tuner.lowering.nest import Group
from tuner.lowering.stages import PRODUCT, TOTAL, Operand, SoftmaxContraction, Stage
from tuner.ops.ir import Expr, Read, Reduce, Tensor, show

Line = tuple[int, str]
"""A depth, and its text."""


@dataclass(frozen=True)
class Node:
    body: tuple[Node, ...] = field(default=(), kw_only=True)

    def text(self) -> str:
        """Its line in a description. With none, the body stands in its place."""
        return ""

    def note(self) -> str:
        """A comment on that line."""
        return ""

    def lines(self) -> Iterator[Line]:
        text, note = self.text(), self.note()
        if text:
            yield 0, f"{text}   # {note}" if note else text
        indent = 1 if text else 0
        for node in self.body:
            yield from ((depth + indent, line) for depth, line in node.lines())


@dataclass(frozen=True)
class Launch(Node):
    """Groups that run side by side. A barrier follows."""

    number: int

    def text(self) -> str:
        return f"launch {self.number}:"


@dataclass(frozen=True)
class Pieces(Node):
    """A group, cut into independent pieces of work. The body computes one."""

    group: Group
    sizes: tuple[tuple[str, int], ...]
    """A piece's size along each index that the group is cut by, slowest first."""
    key: str | None = field(default=None, kw_only=True)
    """The index that takes the segment's place, if the group runs on sorted rows."""

    @property
    def chunks(self) -> dict[str, int]:
        return dict(self.sizes)

    def text(self) -> str:
        cuts = (f", {index} by {size}" for index, size in self.sizes)
        outer = self.key or ("all tokens" if self.group.over_tokens else "segment b")
        return f"for {outer}{''.join(cuts)}:"

    def note(self) -> str:
        return "parallel"


@dataclass(frozen=True)
class ByLength(Node):
    """One side of a portfolio: the body runs if the index's extent is on that side of the threshold."""

    index: str
    threshold: int
    short: bool

    def text(self) -> str:
        return f"if len({self.index}) {'<' if self.short else '>='} {self.threshold}:"


@dataclass(frozen=True)
class TiledStage(Node):
    stage: Stage


@dataclass(frozen=True)
class Loop(Node):
    index: str
    block: int = 1
    condition: Expr | None = None
    """Of a reduction. Blocks that it excludes for all the current rows are skipped."""

    def text(self) -> str:
        return f"for {self.index}{f' by {self.block}' if self.block > 1 else ''}{_where(self.condition)}:"


@dataclass(frozen=True)
class Load(Node):
    """Makes the current block of an operand ready for a `Dot`."""

    operand: Operand

    def text(self) -> str:
        return f"load {show(self.operand.term)}"


@dataclass(frozen=True)
class Dot(Node):
    """Adds the product of two blocks to a result. Its body, if any, runs on each tile whose sum is complete."""

    rows: Operand
    columns: Operand
    condition: Expr | None
    """Which steps of the reduction a row takes."""
    result: str

    def text(self) -> str:
        return f"{self.result} += {show(self.rows.term)} * {show(self.columns.term)}{_where(self.condition)}"


@dataclass(frozen=True)
class Softmax(Node):
    """Turns a block of `dot` into `weight`, and rescales `total` to the new running maximum."""

    stage: SoftmaxContraction

    def text(self) -> str:
        softmax = "online softmax of " if self.stage.normalised else ""
        return f"weight = {softmax}{_term(self.stage.score, 'dot')}{_where(self.stage.condition)}"

    def note(self) -> str:
        return f"its logsumexp goes to {self.stage.log_total.name}" if self.stage.log_total else ""


@dataclass(frozen=True)
class Reduction(Node):
    """A whole reduction in plain loops."""

    reduction: Reduce

    def text(self) -> str:
        return f"total = {show(self.reduction)}"


@dataclass(frozen=True)
class Fold(Node):
    """Reduces a finished tile of `dot` into `total`, so that the product is never stored."""

    reduction: Reduce

    def text(self) -> str:
        return f"total = {show(swap(self.reduction, PRODUCT, Read('dot', ())))}"


@dataclass(frozen=True)
class Store(Node):
    target: Tensor
    value: Expr

    def text(self) -> str:
        return f"{show(read_of(self.target))} = {_term(self.value, 'total')}"


Kind = TypeVar("Kind", bound=Node)


def weights_of(stage: SoftmaxContraction) -> Operand:
    """What `Softmax` leaves, as the rows of the product with the values."""
    return Operand(Read("weight", ()), stage.queries.index, stage.keys.index)


def nested(loops: Sequence[Loop], *body: Node) -> tuple[Node, ...]:
    """The body inside these loops, the first outermost."""
    for loop in reversed(loops):
        body = (Loop(loop.index, loop.block, loop.condition, body=body),)
    return body


def walk(nodes: Iterable[Node], around: tuple[Node, ...] = ()) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Every node in the order that it runs, with the nodes around it, outermost first."""
    for node in nodes:
        yield node, around
        yield from walk(node.body, (*around, node))


def find(nodes: Iterable[Node], kind: type[Kind]) -> list[Kind]:
    return [node for node, _ in walk(nodes) if isinstance(node, kind)]


def blocks_of(around: Iterable[Node]) -> dict[str, int]:
    """The size of the current block of each index that these nodes loop over."""
    return {node.index: node.block for node in around if isinstance(node, Loop)}


def describe(nodes: Iterable[Node]) -> str:
    return "\n".join("  " * depth + text for node in nodes for depth, text in node.lines())


def _term(expr: Expr, total: str) -> str:
    return show(swap(expr, TOTAL, Read(total, ())))


def _where(condition: Expr | None) -> str:
    return f", where {show(condition)}" if condition else ""
