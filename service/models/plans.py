"""A model's plan: the knobs that belong to no one kernel, and the graph that follows from them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from sqlalchemy.orm import Session

from db import blobs, uploads
from db.models import Job, Task
from ragtune.errors import InputError
from ragtune.runtime.archive import digest_of
from ragtune.runtime.chunking import Chunking
from ragtune.runtime.parameters import layout_of
from ragtune.runtime.target import Target
from ragtune.validation import explain
from service.models.variants import graph_of
from wire.assembly import ModelGraph
from wire.messages import PlanReport

HELP = {
    "chunk_tokens": "tokens, for each thread, that go through the whole model together",
    "threads_take": "a chunk each, or a share of each kernel",
    "fusion": "whether a norm shares a kernel with the product before or after it",
    "storage": "the type of the tensors between products",
    "precision": "this layer's arithmetic",
    "smoothing": "percent of a channel's size that this layer's weights take on",
}


def knob_names(graph: ModelGraph) -> set[str]:
    return {*Chunking.model_fields, *(graph.menu.knob_names() if graph.menu else ())}


def knobs_of(whole: Task, chunked: bool = True) -> dict[str, Any]:
    """The default schedule has the plan's precisions, which keep the quality, but not its chunking."""
    knobs = (whole.plan or {}).get("knobs", {})
    return {name: value for name, value in knobs.items() if chunked or name not in Chunking.model_fields}


def chunking_of(knobs: Mapping[str, Any]) -> Chunking | None:
    given = {name: knobs[name] for name in Chunking.model_fields if name in knobs}
    try:
        return Chunking.model_validate(given) if given else None
    except ValidationError as error:
        raise InputError(explain(error.errors()[:1])) from None


def planned_graph(session: Session, job: Job, whole: Task) -> ModelGraph:
    """Without its chunking."""
    graph = graph_of(session, job.workload.operator)
    own = graph.for_device(Target.model_validate(whole.target))
    if own.menu is None:
        return graph
    planned, _ = own.of_calls(own.menu.calls_of(own.menu.plan_from(knobs_of(whole))))
    header, order = layout_of(planned.steps.parameters)
    pieces = (digest_of(header), *(piece for name in order for piece in graph.pieces_of[name]))
    return planned.model_copy(update={"parameters": pieces, "searched": (), "plan": knobs_of(whole, chunked=False)})


def adopt(session: Session, job: Job, whole: Task, plan: PlanReport) -> None:
    chunking_of(plan.knobs)
    whole.plan = plan.model_dump(mode="json")
    if (operator := job.workload.operator).get("quality"):
        header, _ = layout_of(planned_graph(session, job, whole).steps.parameters)
        uploads.add_pieces(session, operator["digest"], [blobs.put(session, header)])
