"""The libraries that run an original model, each set up as its own guide advises."""

from __future__ import annotations

import functools
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine
from measure.bench.peers.onnx_graph import open_session
from ragtune.errors import InputError
from ragtune.runtime.arrays import Array

PACKAGES = {"pytorch": "torch", "onnxruntime": "onnxruntime", "onnxruntime_int8": "onnxruntime", "openvino": "openvino"}
_LAYOUTS = ("loop", "sorted", "padded")
_FOLDER = tempfile.TemporaryDirectory(prefix="ragtune-")


def engines(original: str, int8: bool, threads: int) -> Iterator[tuple[str, Engine]]:
    """By library. An .onnx file is for ONNX Runtime and OpenVINO, and a Hugging Face name or folder for PyTorch."""
    libraries = ["pytorch"] if importlib.util.find_spec("transformers") else []
    if original.lower().endswith(".onnx"):
        if not Path(original).is_file():
            raise InputError(f"there is no file {original}")
        libraries = ["onnxruntime", "openvino", *(["onnxruntime_int8"] if int8 else [])]
    for library in libraries:
        if importlib.util.find_spec(PACKAGES[library]):
            yield library, _engine(library, original, threads)


@functools.cache
def _engine(library: str, original: str, threads: int) -> Engine:
    makers: dict[str, Callable[[str, int], Engine]] = {
        "pytorch": _pytorch,
        "onnxruntime": _onnxruntime,
        "onnxruntime_int8": functools.partial(_onnxruntime, int8=True),
        "openvino": _openvino,
    }
    try:
        return makers[library](original, threads)
    except Exception as error:  # Each library has its own ways to say that it cannot read a model.
        raise InputError(f"{library} cannot load {original}: {str(error).strip()[:300]}") from None


def feeds(piece: Piece, types: Mapping[str, Any]) -> dict[str, Array]:
    """The padded inputs that a model declares, by name, with a mask where it takes one."""
    mask = np.arange(piece.lengths.max()) < piece.lengths[:, None]
    made = {name: mask if "mask" in name else np.zeros_like(mask) for name in types}
    return {name: np.ascontiguousarray(piece.arrays.get(name, made[name]), kind) for name, kind in types.items()}


def _pytorch(original: str, threads: int) -> Engine:
    import torch
    import transformers

    torch.set_num_threads(threads)
    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(original, trust_remote_code=False)
    has_head = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    kind = transformers.AutoModelForSequenceClassification if has_head else transformers.AutoModel
    model = kind.from_pretrained(original, trust_remote_code=False, use_safetensors=True, dtype=torch.float32).eval()
    if not has_head and getattr(model, "pooler", None):
        model.pooler = None

    def prepare(piece: Piece) -> Call:
        given = feeds(piece, dict.fromkeys([*piece.arrays, *["attention_mask"] * piece.is_padded], np.int64))
        tensors = {name: torch.from_numpy(values) for name, values in given.items()}
        return torch.inference_mode()(lambda: model(**tensors)[0])  # type: ignore[no-any-return]

    return Engine("transformers", _LAYOUTS, prepare)


@functools.cache
def optimised_file(original: str, int8: bool = False) -> tuple[Path, str]:
    """The model after ONNX Runtime's transformer optimiser, and what that fused."""
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    path = Path(tempfile.mkdtemp(dir=_FOLDER.name), "model.onnx")
    if int8:
        source, fused = optimised_file(original)
        quantize_dynamic(source, path, weight_type=QuantType.QInt8, extra_options={"DefaultTensorType": 1})
        return path, f"{fused}, dynamic int8"
    model = optimize_model(original, model_type="bert", num_heads=0, hidden_size=0)
    model.save_model_to_file(str(path))
    counts = model.get_fused_operator_statistics()
    return path, f"optimised, {counts.get('Attention', 0) + counts.get('MultiHeadAttention', 0)} attentions fused"


def _onnxruntime(original: str, threads: int, int8: bool = False) -> Engine:
    path, name = optimised_file(original, int8)
    session = open_session(path, threads)
    types = {each.name: each.type[7:-1].replace("float", "float32") for each in session.get_inputs()}
    first = [session.get_outputs()[0].name]

    def prepare(piece: Piece) -> Call:
        given = feeds(piece, types)
        return lambda: session.run(first, given)[0]

    return Engine(name, _LAYOUTS, prepare)


def _openvino(original: str, threads: int) -> Engine:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # or the import reports itself
    import openvino

    # Left alone, it computes in bfloat16 wherever the CPU can.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    compiled = openvino.Core().compile_model(original, "CPU", settings | {"ENABLE_CPU_PINNING": False})
    types = {each.get_any_name(): each.get_element_type().to_dtype() for each in compiled.inputs}
    request = compiled.create_infer_request()

    def prepare(piece: Piece) -> Call:
        given = feeds(piece, types)
        return lambda: request.infer(given, share_inputs=True)[0]

    return Engine("float32", _LAYOUTS, prepare)
