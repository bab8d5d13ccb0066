"""The table of `benchmarks.serving`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from benchmarks.algorithm_table import DEFAULT, RELEASE, TUNED, Cell, milliseconds, names_of, ratio_text, table_line

HEADER = (
    "| Case | Size | Threads | Default, ms | Tuned, ms | Peer, ms | × | × with free padding | Over padding "
    "| × over others | Scratch, KiB | Roofline | Fastest peer |\n|---|---|--:|--:|--:|--:|--:|--:|--:|---|--:|--:|---|"
)


def row(cell: Cell) -> str:
    ours = {
        f"our {label}": seconds for label, seconds in cell.seconds.items() if label not in (DEFAULT, TUNED, RELEASE)
    }
    others = [f"{name} {ratio_text(each / cell.served_seconds)}" for name, each in (cell.named_peers | ours).items()]
    return table_line(
        *names_of(cell),
        milliseconds(cell.seconds[DEFAULT]),
        milliseconds(cell.seconds.get(TUNED)) + "†" * (TUNED in cell.tuned_on_one_thread),
        milliseconds(cell.peers[cell.peer]),
        ratio_text(cell.speedup),
        ratio_text(cell.speedup_with_free_padding),
        ratio_text(cell.over_padding),
        "; ".join(others),
        f"{cell.scratch_bytes[cell.served] / 1024:,.0f}",
        f"{min(cell.roofline_seconds / cell.served_seconds, 1):.0%} of {cell.bound}",
        cell.peer.replace(" ragged", ""),
    )


def tables(cells: Sequence[Cell]) -> Iterator[str]:
    yield HEADER
    yield from map(row, cells)
    yield "\n× is the other's time over that of the tuned bundle, or else of the default."
    yield "Scratch is the memory that a call needs beyond its inputs, its packed weights and its results."
    if any(TUNED in cell.tuned_on_one_thread for cell in cells):
        yield "† was tuned on one thread."
