"""What each module of peers is given, and what it gives."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from measure.bench.layouts import Piece
from measure.bench.peers.patterns import Match
from ragtune.runtime.arrays import Array

Call = Callable[[], Any]


@dataclass(frozen=True)
class Setting:
    operator: Any
    constants: Mapping[str, Array]
    threads: int
    dtype: str = "float32"
    """What PyTorch computes in."""
    match: Match | None = None
    """For an expression that a family knows. Its arrays then go by the pattern's names."""

    @property
    def found(self) -> Match:
        assert self.match, "only an expression matches a pattern"
        return self.match

    def arrays(self, piece: Piece) -> dict[str, Array]:
        """An input may be a weight or not, as its sizes are fixed or not."""
        return {**self.constants, **piece.arrays}


@dataclass(frozen=True)
class Engine:
    """One way for a library to compute the operator."""

    name: str
    layouts: tuple[str, ...]
    """The likely best first: when calls are slow, an engine that loses there is not tried on the rest."""
    prepare: Callable[[Piece], Call]
    """Untimed. The call that it returns is timed, and gives an array with the piece's leading dimensions.

    Several results are a tuple. In a packed layout, a list holds the parts of a result, or of such tuples.
    """
    scratch_bytes: Callable[[int, int], int] = lambda sequences, longest: 0
    """For a piece, if that can dwarf its inputs."""
    pads_untimed: bool = False
    """It pads its own inputs in `prepare`, as the layouts `sorted` and `padded` do for other engines."""


def spans(offsets: Array) -> list[slice]:
    return [slice(start, stop) for start, stop in itertools.pairwise(offsets.tolist())]
