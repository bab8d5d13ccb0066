"""Running an ONNX file in ONNX Runtime, padded and masked."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from tuner.graph.frontends.files import Files, join
from tuner.graph.frontends.onnx_file import external_files, parse
from tuner.graph.ir import Graph
from tuner.graph.padding import pack
from tuner.graph.padding.batches import PaddedBatch
from tuner.graph.padding.layout import SEQUENCE

_PADDED_TOKENS = 1024
_DTYPES = {"float": "float32", "double": "float64"}


def run_onnx(files: Files, name: str, graph: Graph, inputs: Mapping[str, Array]) -> tuple[str, dict[str, Array]]:
    """`graph` is the file as it was imported. It tells how to pad the inputs, and where the outputs' tokens are."""
    import onnxruntime

    packing, lengths = pack(graph), np.diff(inputs["offsets"])
    convention, packed = packing.convention, packing.graph
    sizes = {output: packed.tensor_type(value).sizes for output, value in packed.output_values().items()}
    sequences = {each: np.split(inputs[each], inputs["offsets"][1:-1]) for each in convention.tokens}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    outputs: dict[str, list[Array]] = {each: [] for each in packing.layouts}
    step = convention.batch_size or max(_PADDED_TOKENS // int(lengths.max()), 2)
    with tempfile.TemporaryDirectory(prefix="ragtune-original-") as scratch:
        path = _unpacked(files, name, Path(scratch))
        try:
            session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            dtypes = {each.name: each.type.removeprefix("tensor(").removesuffix(")") for each in session.get_inputs()}
            for start in range(0, len(lengths), step):
                count = min(step, len(lengths) - start)
                # Where the file fixes its size, the last batch is filled up with sequences from the start.
                chosen = np.arange(start, start + (convention.batch_size or count)) % len(lengths)
                batch = PaddedBatch(lengths[chosen], convention.length or int(lengths[chosen].max()))
                padded = {each: _padded([rows[at] for at in chosen], batch) for each, rows in sequences.items()}
                feeds = {
                    each: np.ascontiguousarray(array, _DTYPES.get(dtypes[each], dtypes[each]))
                    for each, array in convention.feeds(padded, batch.lengths).items()
                }
                for each, array in zip(outputs, session.run(list(outputs), feeds), strict=True):
                    rows = packing.layouts[each].arrange(array, batch)[:, :, 0]
                    rows = np.broadcast_to(rows, (len(chosen), *rows.shape[1:]))[:count]
                    rows = rows[batch.real[:count]] if SEQUENCE in packing.layouts[each] else rows[:, 0]
                    outputs[each].append(rows.reshape(len(rows), *sizes[each]))
        except Exception as error:  # ONNX Runtime's errors have no common root.
            raise InputError(f"ONNX Runtime could not run the original: {' '.join(str(error).split())[:400]}") from None
    return f"ONNX Runtime {onnxruntime.__version__}", {each: np.concatenate(parts) for each, parts in outputs.items()}


def _unpacked(files: Files, name: str, folder: Path) -> str:
    content = files.read(name)
    for each in external_files(parse(content)):
        # Reading refuses a name that leaves the model's folder.
        weights = files.read(join(name.rpartition("/")[0], each))
        (folder / each).parent.mkdir(parents=True, exist_ok=True)
        (folder / each).write_bytes(weights)
    (folder / "original.onnx").write_bytes(content)
    return str(folder / "original.onnx")


def _padded(sequences: list[Array], batch: PaddedBatch) -> Array:
    padded = np.zeros((len(sequences), batch.width, *sequences[0].shape[1:]), sequences[0].dtype)
    padded[batch.real] = np.concatenate(sequences)
    return padded
