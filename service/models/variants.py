"""An upload is compiled once for each variant: a precision or a menu, with any calibration, texts and device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from sqlalchemy.orm import Session

from db.models import Upload
from service.errors import NotFound
from wire.assembly import TOKENIZER_VERSION, ModelGraph
from wire.messages import Digest


class ImportResult(BaseModel):
    """The importer's. Every variant has the same probes, so only a first import makes them."""

    graphs: dict[str, ModelGraph]
    probes: tuple[Digest, ...] = ()
    source: tuple[Digest, ...] = ()
    earlier_parameters: tuple[Digest, ...] = ()


def variant_name(operator: Mapping[str, Any]) -> str:
    """One menu serves every quality."""
    precision = "menu" if operator.get("quality") else operator.get("precision", "float32")
    texts = operator.get("texts") and f"texts {operator['texts']}"
    storage = operator.get("storage") and f"stored in {operator['storage']}"
    parts = precision, operator.get("calibration"), texts, operator.get("accelerator"), storage
    return "/".join(filter(None, parts))


def find_upload(session: Session, digest: str) -> Upload:
    if upload := session.get(Upload, digest):
        return upload
    raise NotFound(f"there is no model {digest!r} here: upload it first")


def is_current(upload: Upload, operator: Mapping[str, Any]) -> bool:
    """Whether the variant has been compiled, and has today's tokenizer if it has any."""
    graph = upload.graphs.get(variant_name(operator))
    if graph is None:
        return False
    return not (graph["tokenizer"] and upload.source) or graph.get("tokenizer_version") == TOKENIZER_VERSION


def graph_of(session: Session, operator: Mapping[str, Any]) -> ModelGraph:
    upload, calibration = find_upload(session, operator["digest"]), operator.get("calibration")
    if graph := upload.graphs.get(variant_name(operator)):
        return ModelGraph.model_validate(graph)
    for field, words in (("accelerator", "an accelerator"), ("storage", "storage in bfloat16")):
        if operator.get(field):
            graph_of(session, {**operator, field: None})
            raise NotFound(f"this model has not been compiled for {words} here: submit a job for it")
    if texts := operator.get("texts"):
        if variant_name({"texts": texts}) in upload.graphs:
            raise NotFound("this model has not been compiled for this precision or quality here: submit a job for it")
        raise NotFound(f"this model has no texts {texts!r} here: send the texts first")
    raise NotFound(f"this model has no calibration {calibration!r} here: send the samples first")
