"""What a page needs to write the lines that call a bundle."""

from typing import Any

from sqlalchemy.orm import Session

from db import blobs
from db.models import Trial
from ragtune.runtime.bundle import read_bundle
from wire.assembly import read_assembly


def call_of(session: Session, trial: Trial) -> dict[str, Any] | None:
    """None if the binary is lost. The rest of the page is then needed to serve another."""
    if not blobs.has(session, trial.bundle_digest):
        return None
    binary = blobs.get(session, trial.bundle_digest)
    if trial.task.workload.kind == "model":
        graph = read_assembly(binary).graph
        method = graph.text and ("score" if graph.text.score else "embed" if graph.text.embedding else None)
        arguments = [*(one.name for one in graph.steps.inputs if not one.optional), "offsets"]
        return {"constants": [], "arguments": arguments, "text_method": method}
    signature, backend = read_bundle(binary).manifest.signature, trial.task.target["backend"]
    offsets = () if signature.one_matrix else signature.offsets
    return {
        "constants": signature.constants,
        "arguments": [*(argument.name for argument in signature.inputs if not argument.constant), *offsets],
        "device": None if backend in ("cpu", "fpga") else f"{backend}:0",
    }
