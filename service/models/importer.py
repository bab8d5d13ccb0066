"""The child that imports a model: `python -P -m service.models.importer FOLDER`.

It reads the file `upload` there, and compiles it for each precision; or for the one operator in `variant.json`, with
its calibration or texts in `samples`. It writes each piece under its digest, and last `answer.json`, which
holds an `ImportResult` or a `refusal`. With `earlier.json`, it only makes those steps' parameters again.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ragtune.calibration import Samples, parse_samples
from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from ragtune.runtime.parameters import layout_of
from ragtune.runtime.steps import Steps
from service.models.pieces import cut, cut_file, cut_parameters, cut_tensor
from service.models.variants import ImportResult, variant_name
from tuner.graph.calibration_batch import calibration_batch
from tuner.graph.check import make_probes
from tuner.graph.compiler import PRECISIONS, Compiled, compile_graph
from tuner.graph.earlier import earlier_parameters
from tuner.graph.frontends import Imported, import_model
from tuner.graph.passes import Watcher
from tuner.graph.quality.compiling import compile_menu
from tuner.graph.quality.samples import JudgedBatch, TooFewTexts, count_lengths, split_texts
from tuner.ops import program_of
from wire import lifetime
from wire.assembly import TOKENIZER_VERSION, ModelGraph

_CALIBRATION_TOKENS = 4096


def compile_model(
    imported: Imported, operator: Mapping[str, Any], samples: Samples | None = None, watch: Watcher | None = None
) -> Compiled:
    return _compile(imported, operator, _batch_of(imported, samples) if samples else None, watch)


def _batch_of(imported: Imported, samples: Samples) -> Mapping[str, Array]:
    return calibration_batch(samples, imported, compile_graph(imported.graph).steps)


def _compile(
    imported: Imported,
    operator: Mapping[str, Any],
    calibration: Mapping[str, Array] | None,
    watch: Watcher | None = None,
) -> Compiled:
    accelerator, storage = operator.get("accelerator"), operator.get("storage")
    compiled = compile_graph(
        imported.graph, operator["precision"], watch, calibration=calibration, accelerator=accelerator, storage=storage
    )
    if accelerator and not compiled.steps.offloaded:
        raise InputError(f"the model has no layer that the {accelerator} can run")
    if not compiled.kernels:
        raise InputError("the model computes nothing from its inputs, so there is nothing to tune")
    for kernel in compiled.kernels:
        program_of(kernel)
    return compiled


def compile_upload(folder: Path) -> ImportResult:
    imported = import_model(folder / "upload")
    if (folder / "earlier.json").exists():
        steps = Steps.model_validate_json((folder / "earlier.json").read_bytes())
        return ImportResult(graphs={}, earlier_parameters=cut(folder, earlier_parameters(imported.graph, steps)))
    if (folder / "variant.json").exists():
        operator = json.loads((folder / "variant.json").read_bytes())
        return ImportResult(graphs={variant_name(operator): _variant(folder, imported, operator)})
    graphs = {each: _stored(folder, imported, compile_model(imported, {"precision": each})) for each in PRECISIONS}
    probes = cut(folder, make_probes(folder / "upload", imported))
    return ImportResult(graphs=graphs, probes=probes, source=cut_file(folder, folder / "upload"))


def _variant(folder: Path, imported: Imported, operator: Mapping[str, Any]) -> ModelGraph:
    data = (folder / "samples").read_bytes()
    fields: dict[str, Any] = {"samples": cut(folder, data)}
    if not operator.get("texts"):
        compiled = compile_model(imported, operator, parse_samples(data) if data else None)
        return _stored(folder, imported, compiled, **fields)
    texts = Samples(tuple(map(tuple, json.loads(data))))
    fields["lengths"] = count_lengths(imported, texts.texts)
    searched, held_out = _halves(imported, operator, texts) or (None, None)
    if held_out:
        fields["held_out"] = cut(folder, held_out.to_bytes())
    if searched and operator.get("quality"):
        return _menu(folder, imported, searched, **fields)
    calibration = None
    if operator["precision"] == "int8":
        calibration = _to_calibrate_on(searched) if searched else _batch_of(imported, texts)
    return _stored(folder, imported, _compile(imported, operator, calibration), **fields)


def _menu(folder: Path, imported: Imported, searched: JudgedBatch, **fields: Any) -> ModelGraph:
    assert imported.text
    compiled, menu = compile_menu(imported.graph, imported.text.main_output, _to_calibrate_on(searched))
    pieces_of = {name: cut_tensor(folder, values) for name, values in compiled.parameters.items()}
    header, order = layout_of(compiled.steps.parameters)
    fields["parameters"] = (*cut(folder, header), *(piece for name in order for piece in pieces_of[name]))
    fields |= {"menu": menu, "pieces_of": pieces_of, "searched": cut(folder, searched.to_bytes())}
    return _stored(folder, imported, compiled, **fields)


def _to_calibrate_on(searched: JudgedBatch) -> Mapping[str, Array]:
    return searched.first(_CALIBRATION_TOKENS, fewest=4)


def _halves(imported: Imported, operator: Mapping[str, Any], texts: Samples) -> tuple[JudgedBatch, JudgedBatch] | None:
    """The texts to search on and the held-out ones; or None, for a variant whose quality is not measured."""
    is_asked = bool(operator.get("quality"))
    if operator.get("accelerator") or (operator["precision"] == "float32" and not is_asked):
        return None
    try:
        return split_texts(imported, compile_graph(imported.graph).steps, texts.texts)
    except TooFewTexts:
        if is_asked:
            raise
        return None


def _stored(folder: Path, imported: Imported, compiled: Compiled, **fields: Any) -> ModelGraph:
    if "parameters" not in fields:
        fields["parameters"] = cut_parameters(folder, compiled.steps, compiled.parameters)
    return ModelGraph(
        kernels=compiled.kernels,
        steps=compiled.steps,
        text=imported.text,
        probes=(),
        tokenizer=cut(folder, imported.tokenizer or b""),
        tokenizer_version=TOKENIZER_VERSION,
        **fields,
    )


def main(folder: Path) -> None:
    lifetime.exit_when_told()
    lifetime.volunteer_for_oom_kill()
    try:
        answer = compile_upload(folder).model_dump_json()
    except InputError as error:
        answer = json.dumps({"refusal": str(error)})
    (folder / "answer.json").write_text(answer, "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
