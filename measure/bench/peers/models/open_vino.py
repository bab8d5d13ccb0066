"""A model in OpenVINO. NNCF quantises it for int8."""

from __future__ import annotations

import functools
import logging
import sys
from pathlib import Path
from typing import Any

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine
from measure.bench.peers.models.original import LAYOUTS, Original, Unsupported, feeds


def engine(original: Original, precision: str) -> Engine:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # or the import reports itself
    import openvino

    core = openvino.Core()
    has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if precision == "bfloat16" and not has_bfloat16:
        raise Unsupported("this CPU has no bfloat16 instructions")
    source, name = Path(original.source), precision
    # Left alone, it computes in bfloat16 wherever the CPU can.
    rest = "bfloat16" if precision != "float32" and has_bfloat16 else "float32"
    if precision == "int8":
        source = original.converted("openvino_int8", functools.partial(_quantise, original)) / "model.xml"
        name = f"NNCF's int8, the rest in {rest}"
    settings = {
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[rest],
        "INFERENCE_NUM_THREADS": original.threads,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    compiled = core.compile_model(source, "CPU", settings)
    types, request = _input_types(compiled), compiled.create_infer_request()

    def prepare(piece: Piece) -> Call:
        given = feeds(piece, types)
        return lambda: request.infer(given, share_inputs=True)[0]

    return Engine(name, LAYOUTS, prepare)


def _input_types(model: Any) -> dict[str, Any]:
    return {each.get_any_name(): each.get_element_type().to_dtype() for each in model.inputs}


def _quantise(original: Original, folder: Path) -> None:
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    model = openvino.Core().read_model(original.source)
    samples = nncf.Dataset([feeds(piece, _input_types(model)) for piece in original.samples])
    quantised = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(original.samples))
    openvino.save_model(quantised, folder / "model.xml", compress_to_fp16=False)
