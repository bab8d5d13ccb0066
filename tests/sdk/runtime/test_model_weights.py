"""How a model's bundle stores its weights, and how threads share its batches."""

import json
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from graphs import encoder, model_bundle, offsets_of

import ragtune
from ragtune.runtime.chunking import Chunking
from tuner.graph.builder import Builder
from tuner.graph.evaluate import evaluate
from tuner.graph.ir import TOKENS, TensorType

BATCH = {"input_ids": np.array([0, 4095, 17, 17, 2000]), "offsets": offsets_of([2, 3])}


def table_and_layer(dtype):
    rng, b = np.random.default_rng(0), Builder()
    table, weight = (rng.standard_normal(shape).astype(dtype) for shape in ((4096, 256), (2048, 256)))
    x = b.add("gather", b.constant(table), b.input("input_ids", TensorType((TOKENS,), "int64")))
    return b.finish({"out": b.add("linear", x, b.constant(weight))})


@pytest.mark.parametrize(
    ("dtype", "precision", "megabytes", "error", "version"),
    [
        (np.float32, "float32", 6, 1e-6, 2),
        (np.float16, "float32", 3, 1e-6, 3),
        (ml_dtypes.bfloat16, "float32", 3, 1e-6, 3),
        (np.float32, "bfloat16", 3, 1e-2, 3),
        (np.float32, "int8", 2.5, 3e-2, 3),
    ],
)
def test_weights_take_no_more_bits_than_they_came_with_or_are_read_in(
    tmp_path, dtype, precision, megabytes, error, version
):
    graph, path = table_and_layer(dtype), tmp_path / "model.ragtune"
    path.write_bytes(model_bundle(graph, precision))
    with zipfile.ZipFile(path) as archive:
        tensors = safetensors.deserialize(archive.read("parameters.safetensors"))
        assert json.loads(archive.read("manifest.json"))["format_version"] == version
    assert sum(len(tensor["data"]) for _, tensor in tensors) / 2**20 == pytest.approx(megabytes, abs=0.01)
    wanted = evaluate(graph, BATCH, BATCH["offsets"])["out"]
    assert np.linalg.norm(ragtune.load(path)(**BATCH) - wanted) < error * np.linalg.norm(wanted)


def test_a_table_stays_in_the_file_which_may_then_be_replaced(tmp_path):
    path = tmp_path / "model.ragtune"
    path.write_bytes(bundle := model_bundle(table_and_layer(np.float32)))
    model = ragtune.load(path)
    mapping = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    assert int(mapping.partition("Rss:")[2].split()[0]) < 2500  # In kB, of 6,144.
    path.unlink()
    np.testing.assert_array_equal(model(**BATCH), ragtune.load(bundle)(**BATCH))


@pytest.mark.parametrize("seed", range(4))
def test_the_result_is_the_same_however_threads_take_the_batch(seed):
    rng, bundle = np.random.default_rng(seed), model_bundle(encoder())
    offsets = offsets_of(rng.integers(0, 41, rng.integers(1, 120)) * (rng.random(1) > 0.05))
    batch = {"input_ids": rng.integers(0, 50, offsets[-1]), "offsets": offsets}
    alone = ragtune.load(bundle, threads=1)
    wanted = alone(**batch, output=alone.outputs)
    for threads in (2, 3):
        model = ragtune.load(bundle, threads=threads)
        for way in ("chunks", "kernels"):
            for tokens in (1, 70, 384):
                model.sequence.chunking = Chunking(chunk_tokens=tokens, threads_take=way)
                for found, expected in zip(model(**batch, output=model.outputs), wanted, strict=True):
                    np.testing.assert_array_equal(found, expected)
