"""In the children: the roofline of a winner, and its time beside a peer's."""

from __future__ import annotations

import logging

from measure.padding import NotMeasured
from measure.plan import plan_for
from measure.roofline import Calls, Roofline, model_roofline, roofline
from measure.timing import batch_weights
from ragtune.runtime.bundle import read_bundle
from wire.assembly import read_assembly
from workers.measuring.messages import Announce, ModelRooflineRequest, PeerRequest, RooflineRequest, Step
from workers.measuring.model_batches import timed_lengths

_ROOFLINE = Step("measuring the device's peak", 600.0)
_PEER = Step("being timed", 600.0)


def kernel_roofline(announce: Announce, request: RooflineRequest) -> Roofline:
    """On the batches of the final round."""
    announce(_ROOFLINE)
    task, (library,) = request.task, read_bundle(request.bundle).manifest.libraries
    plan = plan_for(task.workload, True, request.memory_bytes)
    sizes, batches = zip(*plan.batches, strict=True)
    return roofline(task.workload.operator, library, task.threads, batches, batch_weights(sizes, plan.weights))


def whole_model_roofline(announce: Announce, request: ModelRooflineRequest) -> Roofline:
    announce(_ROOFLINE)
    task, assembly = request.task, read_assembly(request.assembly)
    counts = assembly.graph.timed_calls()
    manifests = [read_bundle(bundle).manifest for bundle in assembly.kernels]
    kernels = [Calls(each.operator, each.libraries[0], counts[at]) for at, each in enumerate(manifests) if counts[at]]
    lengths = timed_lengths(task, assembly.graph.steps, True)
    weights = batch_weights([len(batch) for batch in lengths], task.workload.batch_sizes())
    return model_roofline(kernels, task.threads, [{"offsets": batch} for batch in lengths], weights)


def time_peer(announce: Announce, request: PeerRequest) -> float | NotMeasured:
    from measure.bench.baseline import peer_ratio

    logging.disable(logging.WARNING)  # What a peer says of an operator that it lacks goes into the reason.
    announce(_PEER)
    task = request.task
    return peer_ratio(request.library, request.bundle, task.workload, task.threads, lambda: announce(_PEER))
