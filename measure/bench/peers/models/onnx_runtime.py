"""A model in ONNX Runtime, after its transformer optimiser."""

from __future__ import annotations

from pathlib import Path

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine
from measure.bench.peers.models.original import LAYOUTS, Original, feeds
from ragtune.files import read_json


def optimised_file(original: Original, int8: bool = False) -> tuple[Path, str]:
    """The file, and what the optimiser fused."""

    def optimise(folder: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        # With 0 it reads the sizes from the graph, which it cannot do in an export by transformers 5.
        beside = Path(original.source).with_name("config.json")
        config = read_json(beside) if beside.is_file() else {}
        sizes = {"num_heads": config.get("num_attention_heads", 0), "hidden_size": config.get("hidden_size", 0)}
        model = optimize_model(original.source, model_type="bert", **sizes)
        model.save_model_to_file(str(folder / "model.onnx"))
        counts = model.get_fused_operator_statistics()
        fused = counts.get("Attention", 0) + counts.get("MultiHeadAttention", 0)
        (folder / "fused.txt").write_text(f"optimised, {fused} attentions fused")

    def quantise(folder: Path) -> None:
        from onnxruntime.quantization import QuantType, quantize_dynamic

        options = {"DefaultTensorType": 1}
        quantize_dynamic(path, folder / "model.onnx", weight_type=QuantType.QInt8, extra_options=options)

    path = original.converted("onnxruntime", optimise) / "model.onnx"
    name = path.with_name("fused.txt").read_text()
    if int8:
        return original.converted("onnxruntime_int8", quantise) / "model.onnx", f"{name}, dynamic int8"
    return path, name


def engine(original: Original, precision: str) -> Engine:
    from measure.bench.peers.onnx_graph import open_session

    path, name = optimised_file(original, precision == "int8")
    session = open_session(path, original.threads)
    types = {each.name: each.type[7:-1].replace("float", "float32") for each in session.get_inputs()}
    first = [session.get_outputs()[0].name]

    def prepare(piece: Piece) -> Call:
        given = feeds(piece, types)
        return lambda: session.run(first, given)[0]

    return Engine(name, LAYOUTS, prepare)
