"""What `benchmarks.algorithms` finds for each cell, and the tables that show it."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from pydantic import BaseModel

RELEASE, DEFAULT, TUNED, ONE_THREAD = "release", "default", "tuned", "one thread"
HEADER = (
    "| Case | Size | Threads | Release, ms | Default, ms | Tuned, ms | Peer, ms | Release × | Default × | Tuned × "
    "| × with free padding | Over padding | Roofline | Fastest peer |\n"
    "|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|---|"
)
_COLUMNS = (RELEASE, DEFAULT, TUNED)


class Cell(BaseModel):
    case: str
    size: str
    threads: int
    is_main: bool
    is_one_segment: bool
    seconds: dict[str, float]
    """Of each bundle, for a batch."""
    tuned_on_one_thread: list[str]
    """The bundles that were tuned on one thread and run on more."""
    peers: dict[str, float]
    prepadded_peers: dict[str, float]
    roofline_seconds: float
    bound: str
    named_peers: dict[str, float] = {}
    scratch_bytes: dict[str, int] = {}
    """Of each bundle."""
    over_padding: float | None = None
    """The tuned bundle's time on padded batches over its time on real ones."""

    @property
    def key(self) -> tuple[str, str, int]:
        return self.case, self.size, self.threads

    @property
    def peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def served(self) -> str:
        """The tuned bundle, or the default if this cell was not tuned."""
        return TUNED if TUNED in self.seconds else DEFAULT

    @property
    def served_seconds(self) -> float:
        return self.seconds[self.served]

    @property
    def speedup(self) -> float:
        return self.peers[self.peer] / self.served_seconds

    @property
    def speedup_with_free_padding(self) -> float:
        return min([*self.peers.values(), *self.prepadded_peers.values()]) / self.served_seconds

    def speedup_of(self, bundle: str) -> float | None:
        return self.peers[self.peer] / self.seconds[bundle] if bundle in self.seconds else None


def row(cell: Cell) -> str:
    marks = {bundle: "†" * (bundle in cell.tuned_on_one_thread) for bundle in _COLUMNS}
    times = [milliseconds(cell.seconds.get(bundle)) + marks[bundle] for bundle in _COLUMNS]
    ratios = [*map(cell.speedup_of, _COLUMNS), cell.speedup_with_free_padding, cell.over_padding]
    share = f"{min(cell.roofline_seconds / cell.served_seconds, 1):.0%} of {cell.bound}"
    peer_time, peer = milliseconds(cell.peers[cell.peer]), cell.peer.replace(" ragged", "")
    return table_line(*names_of(cell), *times, peer_time, *map(ratio_text, ratios), share, peer)


def tables(cells: Sequence[Cell]) -> Iterator[str]:
    yield HEADER
    yield from map(row, cells)
    yield "\n× is the peer's time over the bundle's."
    yield "Free padding and the roofline are for the tuned bundle, or else the default."
    if any(cell.tuned_on_one_thread for cell in cells):
        yield "† was tuned on one thread."
    yield from _summary([cell for cell in cells if not cell.is_one_segment])
    if scaled := [cell for cell in cells if ONE_THREAD in cell.seconds]:
        yield "\n| One segment | Size | Threads | On one thread, ms | On all, ms | Speed-up |"
        yield "|---|---|--:|--:|--:|--:|"
        for cell in scaled:
            times = cell.seconds[ONE_THREAD], cell.served_seconds
            yield table_line(*names_of(cell), *map(milliseconds, times), ratio_text(times[0] / times[1]))


def _summary(cells: Sequence[Cell]) -> Iterator[str]:
    if not cells:
        return
    yield "\n| Over the peer | Sizes | Threads | Cells | Geometric mean | Least | Where |"
    yield "|---|---|--:|--:|--:|--:|---|"
    parts = {"main": [cell for cell in cells if cell.is_main]}
    if len(parts["main"]) < len(cells):
        parts["all"] = list(cells)
    for sizes, part in parts.items():
        for threads in sorted({cell.threads for cell in part}):
            chosen = [cell for cell in part if cell.threads == threads]
            columns = {bundle: [cell.speedup_of(bundle) for cell in chosen] for bundle in (RELEASE, DEFAULT)}
            if any(TUNED in cell.seconds for cell in chosen):
                columns["tuned, or else default"] = [cell.speedup for cell in chosen]
            columns["the same with free padding"] = [cell.speedup_with_free_padding for cell in chosen]
            for name, ratios in columns.items():
                if known := [(ratio, cell.key) for ratio, cell in zip(ratios, chosen, strict=True) if ratio]:
                    mean = statistics.geometric_mean(ratio for ratio, _ in known)
                    least, (case, size, _) = min(known)
                    yield table_line(
                        name, sizes, threads, len(known), ratio_text(mean), ratio_text(least), f"`{case}` {size}"
                    )


def names_of(cell: Cell) -> tuple[str, str, int]:
    return f"`{cell.case}`", cell.size, cell.threads


def table_line(*columns: object) -> str:
    return f"| {' | '.join(map(str, columns))} |"


def milliseconds(seconds: float | None) -> str:
    return "–" if seconds is None else f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2}f}"


def ratio_text(ratio: float | None) -> str:
    return "–" if ratio is None else f"{ratio:.2f}"
