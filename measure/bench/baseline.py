"""One library at its best, beside a job's winner."""

from __future__ import annotations

from collections.abc import Callable

from measure.bench import peers
from measure.bench.kernel import comparison, set_up_pytorch
from measure.padding import NotMeasured
from ragtune import Workload, load_kernel

_SECONDS = 2.0
"""Of timing in turns, for all batch sizes together."""


def peer_ratio(
    library: str, bundle: bytes, workload: Workload, threads: int, before_size: Callable[[], None]
) -> float | NotMeasured:
    """The library's mean time for a batch, over the bundle's. Call it in a process without the compiler."""
    if library not in peers.installed():
        return NotMeasured("it is not installed on the board: pip install 'ragtune[bench]' adds it")
    variants = [library]
    if library == "pytorch":
        set_up_pytorch(threads)
        variants.append(peers.BFLOAT16)
    kernel, weights = load_kernel(bundle, threads), workload.batch_sizes()
    ours = theirs = 0.0
    for size, weight in weights.items():
        before_size()
        found = comparison([kernel], workload, size, _SECONDS / len(weights), "normal", variants)
        if found.best is None or found.best.seconds is None:
            notes = (f"{entry.label} {entry.note}" for entry in found.peers)
            return NotMeasured(next(notes, "ragtune knows no way to compute this operator with it"))
        ours, theirs = ours + weight * found.seconds, theirs + weight * found.best.seconds
    return theirs / ours
