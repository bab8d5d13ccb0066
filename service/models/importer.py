"""The child that imports a model: `python -P -m service.models.importer FOLDER`.

It reads the file `upload` there, and compiles it for each precision; or for the one operator in `variant.json`, with
the file `samples` if that is calibrated. It writes each piece under its digest, and last `answer.json`, which
holds an `ImportResult` or a `refusal`.
"""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ragtune.calibration import Samples, parse_samples
from ragtune.errors import InputError
from ragtune.runtime.archive import digest_of
from ragtune.runtime.model_bundle import pack_parameters
from service.models.variants import ImportResult, variant_name
from tuner.graph.calibration_batch import calibration_batch
from tuner.graph.check import make_probes
from tuner.graph.compiler import PRECISIONS, Compiled, compile_graph
from tuner.graph.frontends import Imported, import_model
from tuner.graph.passes import Watcher
from tuner.ops import program_of
from wire import lifetime
from wire.assembly import PIECE_BYTES, TOKENIZER_VERSION, ModelGraph


def compile_model(
    imported: Imported, operator: Mapping[str, Any], samples: Samples | None = None, watch: Watcher | None = None
) -> Compiled:
    batch = calibration_batch(samples, imported, compile_graph(imported.graph).steps) if samples else None
    precision, accelerator = operator["precision"], operator.get("accelerator")
    compiled = compile_graph(imported.graph, precision, watch, calibration=batch, accelerator=accelerator)
    if accelerator and not compiled.steps.offloaded:
        raise InputError(f"the model has no layer that the {accelerator} can run")
    if not compiled.kernels:
        raise InputError("the model computes nothing from its inputs, so there is nothing to tune")
    for kernel in compiled.kernels:
        program_of(kernel)
    return compiled


def compile_upload(folder: Path) -> ImportResult:
    imported = import_model(folder / "upload")
    variant = json.loads((folder / "variant.json").read_bytes()) if (folder / "variant.json").exists() else None
    data = (folder / "samples").read_bytes() if variant and variant.get("calibration") else b""
    graphs = {}
    for operator in [variant] if variant else [{"precision": precision} for precision in PRECISIONS]:
        compiled = compile_model(imported, operator, parse_samples(data) if data else None)
        graphs[variant_name(operator)] = ModelGraph(
            kernels=compiled.kernels,
            steps=compiled.steps,
            text=imported.text,
            parameters=_cut(folder, pack_parameters(compiled.parameters)),
            probes=(),
            tokenizer=_cut(folder, imported.tokenizer or b""),
            tokenizer_version=TOKENIZER_VERSION,
            samples=_cut(folder, data),
        )
    if variant:
        return ImportResult(graphs=graphs)
    probes = _cut(folder, make_probes(folder / "upload", imported))
    return ImportResult(graphs=graphs, probes=probes, source=_cut(folder, (folder / "upload").read_bytes()))


def _cut(folder: Path, content: bytes) -> tuple[str, ...]:
    digests = []
    for start in range(0, len(content), PIECE_BYTES):
        piece = content[start : start + PIECE_BYTES]
        digests.append(digest_of(piece))
        if not (folder / digests[-1]).exists():
            (folder / digests[-1]).write_bytes(piece)
    return tuple(digests)


def main(folder: Path) -> None:
    lifetime.exit_when_told()
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, this goes and the API stays.
    try:
        answer = compile_upload(folder).model_dump_json()
    except InputError as error:
        answer = json.dumps({"refusal": str(error)})
    (folder / "answer.json").write_text(answer, "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
