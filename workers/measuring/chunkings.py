"""In the child: the fastest way to cut the workload's batches into chunks, and to give those to threads."""

from __future__ import annotations

import functools
from collections.abc import Callable

from measure import timing
from ragtune.runtime.chunking import CHUNK_TOKENS, Chunking
from ragtune.runtime.model import Model
from ragtune.runtime.sequence import KernelSequence
from wire.assembly import ModelGraph
from workers.measuring.loaded import Batch, SampleBatches
from workers.measuring.messages import Announce, Task

_SIZES = (CHUNK_TOKENS, 96, 192, 768, 1536)
_GAIN = 0.015
_SCREENING = timing.Effort(seconds=0.05, fewest_passes=2)
_PLAY_OFF = timing.Effort(seconds=0.1, fewest_passes=4)


def best_chunking(
    announce: Announce, task: Task, graph: ModelGraph, model: Model, run: Callable[[Batch], object]
) -> Chunking | None:
    """None if that is the default. `run` takes a batch through `model`."""
    sequence = model.sequence
    if not isinstance(sequence, KernelSequence):  # Only a CPU cuts a batch into chunks.
        return None
    sample = SampleBatches(announce, task, graph, max(_SIZES) * task.threads)
    tokens = max(batch["offsets"][-1] for batch in sample.batches) / task.threads
    # Of the sizes that hold a whole batch, one stands for all.
    sizes = {min(size, tokens): size for size in reversed(_SIZES)}.values()
    ways = (Chunking().threads_take, "kernels") if task.threads > 1 else (Chunking().threads_take,)
    others = [Chunking.model_validate({"chunk_tokens": size, "threads_take": way}) for size in sizes for way in ways]
    chunkings, held = list(dict.fromkeys([Chunking(), *others])), sequence.chunking

    def run_with(chunking: Chunking, batch: Batch) -> None:
        sequence.chunking = chunking
        run(batch)

    # The fastest of several noisy times is a lucky one, so it meets the default again.
    for effort in (_SCREENING, _PLAY_OFF):
        if len(chunkings) > 1:
            seconds = sample.seconds([functools.partial(run_with, each) for each in chunkings], effort)
            gains = min(seconds) < (1 - _GAIN) * seconds[0]
            chunkings = [Chunking(), chunkings[seconds.index(min(seconds))]] if gains else [Chunking()]
    sequence.chunking = held
    return chunkings[1] if len(chunkings) > 1 else None
