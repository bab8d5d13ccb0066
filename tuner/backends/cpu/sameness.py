"""Which schedules compile to the same code, told without compiling them."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from tuner.backends.cpu.plan import Plan
from tuner.lowering.stages import Contraction, Loops, SoftmaxContraction, Stage

_IN_THE_NEST = ("fuse_epilogue", "transpose", "fuse_stages", "fuse_tokens", "side_by_side")
_IN_THE_STAGES = ("pack_rows", "pack_values", "depth_block", "loop_vectors", "loop_rows", "lookahead", "prefetch")


def code_key(plan: Plan) -> Hashable:
    """Plans with one key have the same code. A knob stands in it as what the emitters make of it, or else as it is."""
    nest = plan.nest
    knobs = dataclasses.asdict(plan.settings)
    for name in (*_IN_THE_NEST, *_IN_THE_STAGES):
        del knobs[name]
    intermediates = [stage.target.name for stage in nest.stages if not nest.symbols.is_argument(stage.target.name)]
    if not any(len(nest.stored_dims(name)) > 1 for name in intermediates):
        del knobs["storage_multiple"]
    return (
        nest.launches,
        tuple(knobs.values()),
        tuple(tuple(plan.chunks(group).items()) for group in nest.groups),
        tuple(_stage_key(plan, stage) for stage in nest.stages),
        plan.short and (plan.short_below, code_key(plan.short)),
    )


def _stage_key(plan: Plan, stage: Stage) -> Hashable:
    s = plan.settings
    if isinstance(stage, Contraction):
        padded = plan.packs_rows(stage)
        can_fetch = not padded or not plan.prepacks(stage) or s.stationary == "rows"
        return padded, plan.depth_block(stage), s.prefetch and can_fetch
    if isinstance(stage, SoftmaxContraction):
        return plan.packs_rows(stage), plan.packs_values(stage), s.prefetch
    assert isinstance(stage, Loops)
    vector, dims = plan.vector_index(stage), stage.target.dims
    size = plan.dims[vector].size if vector and not any(plan.dims[name].upto for name in dims) else None
    wide = min(s.loop_vectors, max(size // plan.isa.lanes, 1)) if size else s.loop_vectors
    looks_ahead = vector not in stage.reduced and any(plan.dims[name].ragged for name in stage.reduced)
    return wide, s.lookahead * looks_ahead
