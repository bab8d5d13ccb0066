"""From an uploaded file to a stored model. The file is read only by a child, so nothing in it can harm this process."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy.orm import Session

from db import blobs, devices, uploads
from db.engine import insert_if_absent
from db.models import Upload
from ragtune import Workload
from ragtune.calibration import Samples
from ragtune.errors import InputError
from ragtune.limits import MAX_IMPORT_SECONDS
from service.context import Service
from service.errors import NotFound
from service.jobs.placement import boards_for
from service.models.tasks import can_host
from service.models.variants import ImportResult, find_upload, graph_of, is_current
from service.models.views import TextsView
from tuner.backends import get_backend
from wire.assembly import PIECE_BYTES, ModelGraph
from wire.lifetime import LIFELINE

log = logging.getLogger(__name__)

COMPILED_OTHERWISE = "this result is from a release that compiled the model differently: tune it again"
IMPORTS = ThreadPoolExecutor(1, "import")
"""One at a time, since each holds a few copies of its weights."""


def import_upload(service: Service, folder: Path, digest: str, name: str, by: str) -> bool:
    """`folder` holds the file `upload`. Returns False if the model was here already, and whole."""
    with service.read() as session:
        if uploads.is_whole(session, digest):
            return False
    answer = _in_a_child(folder)
    fields = {
        "name": name,
        "size": (folder / "upload").stat().st_size,
        "source": list(answer.source),
        "uploaded_by": by,
    }
    with _storing(service, folder, digest, answer) as session:
        insert_if_absent(session, Upload, digest=digest, graphs={}, **fields)
    return True


def add_variant(service: Service, operator: dict[str, Any], samples: bytes | None = None) -> None:
    """Compile an upload for this operator, unless that has been done. `samples` is a new calibration, or new texts."""
    digest = operator["digest"]
    with tempfile.TemporaryDirectory(prefix="ragtune-upload-") as scratch:
        folder = Path(scratch)
        with service.read() as session, (folder / "upload").open("wb") as file:
            upload = find_upload(session, digest)
            if is_current(upload, operator):
                return
            like = graph_of(session, {"digest": digest} if samples else _with_the_samples(operator))
            (folder / "samples").write_bytes(samples or b"".join(blobs.get(session, piece) for piece in like.samples))
            file.writelines(blobs.get(session, piece) for piece in upload.source)
        (folder / "variant.json").write_text(json.dumps({"precision": "float32"} | operator))
        answer = _in_a_child(folder).model_copy(update={"probes": like.probes})
        with _storing(service, folder, digest, answer) as session:
            find_upload(session, digest)  # It may have been pruned meanwhile.


def _with_the_samples(operator: dict[str, Any]) -> dict[str, Any]:
    """The variant that was compiled when this one's samples were sent."""
    if operator.get("texts"):
        return {"digest": operator["digest"], "texts": operator["texts"]}
    return operator | {"accelerator": None, "storage": None}


def add_texts(service: Service, digest: str, samples: Samples) -> TextsView:
    operator = {"digest": digest, "texts": samples.digest}
    add_variant(service, operator, json.dumps(samples.texts).encode())
    with service.read() as session:
        lengths = graph_of(session, operator).lengths
    shapes = {"histogram": {str(length): count for length, count in lengths.items()}}
    return TextsView(digest=samples.digest, count=len(samples.texts), pairs=len(samples.texts[0]) == 2, shapes=shapes)


def earlier_pieces(session: Session, digest: str, graph: ModelGraph) -> Iterator[bytes]:
    """The parameters of a graph that came in a history, made again from the upload."""
    with tempfile.TemporaryDirectory(prefix="ragtune-upload-") as scratch:
        folder = Path(scratch)
        with (folder / "upload").open("wb") as file:
            file.writelines(blobs.get(session, piece) for piece in find_upload(session, digest).source)
        (folder / "earlier.json").write_text(graph.steps.model_dump_json())
        if _in_a_child(folder).earlier_parameters != graph.parameters:
            raise NotFound(COMPILED_OTHERWISE)
        for piece in graph.parameters:
            yield (folder / piece).read_bytes()


def compile_for(service: Service, workload: Workload, names: Sequence[str]) -> Workload:
    """Compile a job's model, if need be.

    A job that names an accelerator, in its precision, is for that accelerator. One for a GPU gets its storage.
    """
    operator = workload.operator.canonical()
    with service.read() as session:
        for board in (board for name in names for board in devices.named(session, name)):
            accelerator = get_backend(board.backend).accelerator
            if accelerator and accelerator.precision == operator.get("precision"):
                operator["accelerator"] = board.backend
        if operator.get("precision") in ("bfloat16", "int8") and not operator.get("accelerator"):
            for board in (board for boards in boards_for(session, names, can_host).values() for board in boards):
                operator["storage"] = operator.get("storage") or get_backend(board.backend).model_storage
        is_ready = is_current(find_upload(session, operator["digest"]), operator)
    if not is_ready:
        IMPORTS.submit(add_variant, service, operator).result()
    return Workload(operator=operator, shapes=workload.shapes.to_json())


@contextmanager
def _storing(service: Service, folder: Path, digest: str, answer: ImportResult) -> Iterator[Session]:
    """Store the answer's pieces, then its graphs. The block shares their transaction, and sees to the upload's row."""
    graphs = {name: graph.model_copy(update={"probes": answer.probes}) for name, graph in answer.graphs.items()}
    named = {*answer.source, *(piece for graph in graphs.values() for piece in graph.pieces)}
    pieces = sorted(piece for piece in named if (folder / piece).exists())
    waiting = pieces[::-1]
    while waiting:  # Short transactions, since on SQLite one holds up every other writer.
        with service.write() as session:
            written = 0
            while waiting and written < PIECE_BYTES:
                path = folder / waiting.pop()
                written += path.stat().st_size
                if not blobs.has(session, path.name):
                    blobs.put(session, path.read_bytes())
    with service.write() as session:
        uploads.hold(session, digest)
        yield session
        for pruned in [piece for piece in pieces if not blobs.hold(session, piece)]:
            blobs.put(session, (folder / pruned).read_bytes())
        uploads.add_graphs(session, digest, {name: one.model_dump(mode="json") for name, one in graphs.items()}, pieces)


def _in_a_child(folder: Path) -> ImportResult:
    command = [sys.executable, "-P", "-m", "service.models.importer", str(folder)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAGTUNE_")}
    with (
        (folder / "log").open("wb") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment | {LIFELINE: "1"}
        ) as child,
    ):
        try:
            status = child.wait(MAX_IMPORT_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            raise InputError(f"importing the model took longer than the limit of {MAX_IMPORT_SECONDS} s") from None
    if not (folder / "answer.json").exists():
        words = (folder / "log").read_text(errors="replace").strip()
        log.warning("an import ended with status %s: %s", status, words[-4000:])
        cause = (
            words.rpartition("\n")[2][:500] if status > 0 else "the importer was stopped, perhaps for lack of memory"
        )
        raise InputError(f"the model cannot be imported: {cause}")
    answer: dict[str, Any] = json.loads((folder / "answer.json").read_bytes())
    if "refusal" in answer:
        raise InputError(answer["refusal"])
    return ImportResult.model_validate(answer)
