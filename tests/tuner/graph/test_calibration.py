import gzip
import io

import numpy as np
import pytest
from graphs import model_bundle, offsets_of
from models import import_path, write_model

import ragtune
from ragtune.calibration import parse_samples
from tuner.graph import calibration_batch as batches
from tuner.graph.builder import Builder
from tuner.graph.calibration import calibrate
from tuner.graph.compiler import compile_graph
from tuner.graph.evaluate import evaluate
from tuner.graph.ir import TOKENS, TensorType

CLEAN = "a café\nthe second\tof a pair\n"


def with_outliers(seed):
    """One channel is 100 times the others, and its weights are small, as in a transformer."""
    x = np.random.default_rng(seed).standard_normal((200, 64), np.float32)
    x[:, 7] *= 100
    return {"x": x, "offsets": offsets_of([200])}


def outlier_layer():
    b, weight = Builder(), np.random.default_rng(9).standard_normal((48, 64))
    weight[:, 7] /= 100
    b.origin = "the layer"
    return b.finish({"out": b.add("linear", b.input("x", TensorType((TOKENS, 64))), b.constant(weight))}), weight


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def test_scales_by_channel_save_the_small_channels_and_the_stated_error_is_true():
    (graph, weight), unseen = outlier_layer(), with_outliers(1)
    exact = unseen["x"] @ weight.T

    def error(scales):
        folded = weight * scales
        steps = np.abs(folded).max(1, keepdims=True) / 127
        rounded = np.clip(np.rint(unseen["x"] / scales), -127, 127) @ (np.rint(folded / steps) * steps).T
        return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)

    chosen = error(calibrate(graph, with_outliers(0)).nodes[0].attrs["scales"])
    assert chosen < 0.03 < 0.3 < error(np.full(64, np.abs(unseen["x"]).max() / 127))
    (stated,) = compile_graph(graph, "int8", accelerator="fpga", calibration=with_outliers(0)).steps.calibration
    assert stated.layer == "the layer" and stated.error == pytest.approx(chosen, rel=0.25)


def test_the_cpu_uses_the_scales():
    (graph, _), unseen = outlier_layer(), with_outliers(1)
    exact = evaluate(graph, unseen, unseen["offsets"])["out"]
    model = ragtune.load(model_bundle(graph, "int8", calibration=with_outliers(0)))
    assert len(model.steps.calls[0].inputs) == 5 and len(model.steps.calibration) == 1
    assert np.linalg.norm(model(**unseen) - exact) < 0.03 * np.linalg.norm(exact)


def test_calibration_needs_int8():
    with pytest.raises(ragtune.InputError, match="scales for int8"):
        compile_graph(outlier_layer()[0], calibration=with_outliers(0))


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", " \r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        gzip.compress(CLEAN.encode()),
        '[\n"a café",\n["the second", "of a pair"]\n]'.encode(),
        '{\n "texts": [\n  "a café",\n  ["the second", "of a pair"]\n ]\n}'.encode(),
        '```json\n// samples\n["a café", ["the second", "of a pair"]]\n```'.encode(),
        '["a café"]\n["the second", "of a pair"]'.encode(),
    ],
)
def test_the_digest_is_of_what_the_file_says(saved):
    assert parse_samples(saved).texts == (("a café",), ("the second", "of a pair"))
    assert parse_samples(saved).digest == parse_samples(CLEAN.encode()).digest != parse_samples(b"a cafe").digest


def test_arrays_have_a_digest_of_their_values():
    narrow, wide, other = (
        parse_samples(npz(input_ids=ids, offsets=[0, 2])) for ids in (np.int16([1, 2]), np.int64([1, 2]), [2, 1])
    )
    assert narrow.digest == wide.digest != other.digest


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b" \n", "no samples"),
        (b"one\na\tb\tc", "sample 2"),
        (b'["a", 3]', "sample 2"),
        (b'{"text": "a"}', "JSON records"),
        (b'{ "text": "a" }\n{ "text": "b" }', "JSON records"),
        (b'{\n "texts": ["a"],\n "labels": ["b"]\n}', "JSON records"),
        (b"[\n 'a',\n 'b'\n]", "not valid JSON"),
        (b"[\n 101,\n 7\n]", "sample 1"),
        (b"12\n40\n", "only numbers"),
        (b"id\ttext\n1\ta cat\n", "is a table"),
        (npz(input_ids=[1]), "their offsets"),
        (npz(offsets=np.array([{}])), "plain arrays"),
        (npz(offsets=[0])[:40], "plain arrays"),
    ],
)
def test_a_bad_file_is_refused(saved, message):
    with pytest.raises(ragtune.InputError, match=message):
        parse_samples(saved)


def test_samples_become_a_checked_batch_of_bounded_size(tmp_path, monkeypatch):
    imported = import_path(write_model(tmp_path))
    steps = compile_graph(imported.graph).steps
    batch = batches.calibration_batch(parse_samples(CLEAN.encode()), imported, steps)
    assert len(batch["offsets"]) == 4 and len(batch["input_ids"]) == batch["offsets"][-1]
    assert len(compile_graph(imported.graph, "int8", calibration=batch).steps.calibration) == 8
    monkeypatch.setattr(batches, "MOST_TOKENS", 10)
    samples = parse_samples(npz(input_ids=np.arange(40), offsets=np.arange(0, 41, 5)))
    assert batches.calibration_batch(samples, imported, steps)["input_ids"].tolist() == [*range(5), *range(20, 25)]
    with pytest.raises(ragtune.InputError, match=r"in the calibration samples, input_ids\[0\] is 999"):
        batches.calibration_batch(parse_samples(npz(input_ids=[999], offsets=[0, 1])), imported, steps)
