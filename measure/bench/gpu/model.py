"""A whole model's bundle on a GPU, beside transformers on padded batches."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from measure import timing
from measure.bench.gpu.benchmark import GpuBenchmark, TimedPeer
from measure.bench.layouts import RaggedBatch
from measure.bench.model import cheapest_precision, compare_outputs, draw_model_batches
from measure.bench.peers.models import pytorch
from measure.bench.results import Comparison, Report
from ragtune import Model, Workload, load_model
from ragtune.errors import InputError
from ragtune.runtime.executors.gpu.sequence import GpuSequence
from ragtune.runtime.model_inputs import prepare

_COMPARED_SEQUENCES = 16
_load = functools.lru_cache(maxsize=2)(load_model)


def run_model_bench(path: str, originals: Sequence[str], workload: Workload, device: str, seconds: float) -> Report:
    benchmark, model, peer = GpuBenchmark(device), _load(path, device=device), None
    sources = [source for source in originals if not source.lower().endswith(".onnx")]
    if sources and benchmark.has_peers and importlib.util.find_spec("transformers"):
        # A CPU may have no instructions for bfloat16.
        is_narrow = cheapest_precision(model) != "float32" and benchmark.shares_device
        peer = _original(sources[0], benchmark.peer_device, "bfloat16" if is_narrow else "float32")
    else:
        benchmark.notes.append(
            "No peer ran: give --original a Hugging Face name or folder, and pip install 'ragtune[bench]'."
        )
    sizes = workload.batch_sizes()
    comparisons = [_comparison(benchmark, model, peer, draw_model_batches(model, workload, n), seconds) for n in sizes]
    return benchmark.report(model.manifest.operator, {}, comparisons)


@functools.lru_cache(maxsize=2)
def _original(source: str, device: str, dtype: str) -> Any:
    import torch

    try:
        return pytorch.load(source).to(device, getattr(torch, dtype))
    except (OSError, ValueError) as error:
        raise InputError(f"pytorch cannot load {source}: {str(error).strip()[:300]}") from None


def _comparison(
    benchmark: GpuBenchmark, model: Model, peer: Any, batches: Sequence[RaggedBatch], seconds: float
) -> Comparison:
    sequence, timed_peers, first = model.sequence, list[TimedPeer](), model.steps.outputs[model.outputs[0]]
    assert isinstance(sequence, GpuSequence)
    if peer is not None:
        with benchmark.adding(timed_peers, "padded") as timed_peer:
            calls = [_padded(peer, batch) for batch in batches]
            count = min(len(batches[0].lengths), _COMPARED_SEQUENCES)
            found, rows = calls[0]()[:count].float().cpu().numpy(), int(batches[0].offsets[count])
            if model.steps.values[first].rows == "T":
                found = found[np.arange(found.shape[1]) < batches[0].lengths[:count, None]]
            few = {name: values[:rows] for name, values in batches[0].arrays.items()}
            expected = model(output=None, offsets=batches[0].offsets[: count + 1], **few)
            timed_peer.entry.difference = compare_outputs(model, timed_peer.entry, found.ravel(), expected.ravel())
            for call in calls:
                benchmark.time_too(timed_peer, call)
    ours = [timing.SelfTimed(sequence.timer([first], *prepare(model.steps, batch.arguments))) for batch in batches]
    return benchmark.run(len(batches[0].lengths), [ours], timed_peers, seconds)


def _padded(peer: Any, batch: RaggedBatch) -> Callable[[], Any]:
    import torch

    mask = np.arange(batch.lengths.max()) < batch.lengths[:, None]
    arrays = {"attention_mask": mask.astype(np.int64)}
    for name, values in batch.arrays.items():
        arrays[name] = np.zeros(mask.shape, values.dtype)
        arrays[name][mask] = values
    tensors = {name: torch.from_numpy(values).to(peer.device) for name, values in arrays.items()}
    return lambda: peer(**tensors)[0]
