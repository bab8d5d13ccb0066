import importlib.util
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from models import LONGEST, upload_of, write_model
from padded import WIDTH, Padded, write_onnx

from ragtune.errors import InputError
from tuner.graph import original, samples
from tuner.graph.builder import Builder
from tuner.graph.check import WrongModel, check_model, make_probes
from tuner.graph.evaluate import evaluate
from tuner.graph.frontends import Imported, import_model
from tuner.graph.ir import TOKENS, TensorType
from tuner.graph.passes.padding import remove_padding


class Evaluated:
    """A graph in NumPy, called as a compiled model is."""

    def __init__(self, graph, spoil=lambda values: values):
        self.graph, self.outputs, self.spoil = remove_padding(graph), graph.outputs, spoil

    def __call__(self, output, offsets, **inputs):
        found = evaluate(self.graph, inputs, offsets)
        return [self.spoil(found[name]) for name in output]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    upload = upload_of(
        write_onnx(tmp_path_factory.mktemp("onnx") / "model.onnx", external=True), tmp_path_factory.mktemp("up")
    )
    imported = import_model(upload)
    return imported.graph, make_probes(upload, imported, [21, 21, 900])


def test_an_onnx_file_is_checked_against_onnx_runtime_at_varied_lengths(exported):
    graph, probes = exported
    report = check_model(Evaluated(graph), probes)
    assert report.reference.startswith("ONNX Runtime ")
    assert 0 < report.error < 1e-5 and report.least_cosine > 0.999999
    assert {1, 2, 21, LONGEST} <= set(np.diff(safetensors.numpy.load(probes)["input/offsets"]))


def one_row(change):
    def spoil(values):
        values[-1] = change(values[-1])
        return values

    return spoil


@pytest.mark.parametrize(
    ("precision", "spoil", "message"),
    [
        ("float32", one_row(lambda row: row + 2e-4), "last_hidden_state, against ONNX Runtime .* is off by 0.0002"),
        ("float32", one_row(lambda row: row * np.nan), "holds NaN"),
        ("float32", lambda values: values[:, 1:], "has shape"),
        ("bfloat16", one_row(lambda row: row + 0.3), "the least allowed in bfloat16 is"),
        ("bfloat16", one_row(lambda row: row * 2), "is off by"),
        ("int8", one_row(lambda row: row[::-1]), "the least allowed in int8 is"),
        ("int8", one_row(lambda row: row * 0), "cosine of 0.0000"),
    ],
)
def test_one_wrong_token_fails_the_check(exported, precision, spoil, message):
    with pytest.raises(WrongModel, match=message):
        check_model(Evaluated(exported[0], spoil), exported[1], precision)


def test_rounding_passes_in_a_lower_precision(exported):
    model = Evaluated(exported[0], lambda values: values.round(2))
    assert 1e-3 < check_model(model, exported[1], "bfloat16").error < 1e-2


def test_missing_outputs_and_damaged_probes_are_noticed(exported):
    with pytest.raises(WrongModel, match="the model gives a, b, but the original last_hidden_state"):
        check_model(Evaluated(replace(exported[0], outputs=("a", "b"))), exported[1])
    with pytest.raises(InputError, match="probes are damaged"):
        check_model(Evaluated(exported[0]), exported[1][:-4])


def test_a_file_with_fixed_sizes_is_run_in_batches_of_its_size(tmp_path):
    m = Padded(batch=3, sequence=9)
    x, mask = m.input("x", "float32", WIDTH), m.input("mask", "int32")
    y = m.attention(x, lambda scores: m.Add(scores, m.key_mask(mask)))
    path = m.save(tmp_path / "model.onnx", y=m.Transpose(y, perm=[2, 1, 0]), first=m.dense(m.Gather(y, 0, axis=1), 1))
    imported = import_model(path)
    probes = make_probes(path, imported)
    assert check_model(Evaluated(imported.graph), probes).error < 1e-5
    with pytest.raises(WrongModel, match=r"first, .* is off by"):
        check_model(Evaluated(imported.graph, lambda x: x + 9 * (x.shape[1] == 1)), probes, "int8")


def test_an_original_that_gives_nan_is_refused(tmp_path):
    m = Padded()
    path = m.save(tmp_path / "model.onnx", y=m.Sqrt(m.input("x", "float32", WIDTH)))
    with pytest.raises(InputError, match="the original's y holds NaN"):
        make_probes(path, import_model(path))


@pytest.mark.parametrize(
    ("labels", "kind"),
    [(0, "RobertaModel"), pytest.param(2, "RobertaForSequenceClassification", marks=pytest.mark.full)],
)
def test_a_folder_is_checked_against_transformers(tmp_path, labels, kind):
    upload = upload_of(write_model(tmp_path / "model", "roberta", labels=labels), tmp_path)
    imported = import_model(upload)
    probes = make_probes(upload, imported)
    report = check_model(Evaluated(imported.graph), probes)
    assert report.reference.startswith("transformers ") and f"({kind})" in report.reference
    other = import_model(upload_of(write_model(tmp_path / "other", "roberta", labels=labels, seed=1), tmp_path))
    with pytest.raises(WrongModel):
        check_model(Evaluated(other.graph), probes)


def test_without_transformers_the_report_names_numpy(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "transformers" and find(name, *rest))
    upload = upload_of(write_model(tmp_path / "model", labels=1), tmp_path)
    imported = import_model(upload)
    probes = make_probes(upload, imported)
    assert probes == make_probes(upload, imported)
    assert "float64 NumPy (transformers is not" in check_model(Evaluated(imported.graph), probes).reference
    assert set(safetensors.numpy.load(probes)["input/token_type_ids"]) == {0, 1}


def test_a_board_loads_no_front_end_to_check():
    program = "import sys, tuner.graph.check; print([m for m in sys.modules if 'onnx' in m or 'frontends' in m])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_only_a_row_that_magnifies_rounding_gets_a_wider_bound(monkeypatch):
    """The last row's two features nearly cancel, and what is left is scaled up."""
    b = Builder()
    x = b.add("multiply", b.input("x", TensorType((TOKENS, 2))), b.constant([0.1, 0.3]))
    graph = b.finish({"out": b.add("multiply", b.add("reduce", x, how="sum"), b.constant(1e4))})
    inputs = {"x": np.float32([[1e-4, 1e-4], [3, -1]]), "offsets": np.array([0, 2])}
    monkeypatch.setattr(samples, "sample_inputs", lambda *_: inputs)
    monkeypatch.setattr(original, "run_original", lambda *_: ("NumPy", evaluate(graph, inputs, [0, 2])))
    probes = make_probes(None, Imported(graph))
    assert check_model(Evaluated(graph, one_row(lambda row: row + 1e-3)), probes).error > 9e-4
    for spoil in (one_row(lambda row: row + 3e-3), lambda values: values + 2e-4):
        with pytest.raises(WrongModel, match="is off by"):
            check_model(Evaluated(graph, spoil), probes)


def test_a_lower_precision_may_flip_a_few_rows_only_of_a_model_that_magnifies_rounding(exported):
    graph, tensors = exported[0], safetensors.numpy.load(exported[1])
    rows = len(tensors["output/last_hidden_state"])
    marked = safetensors.numpy.save(tensors | {"sensitive/last_hidden_state": np.arange(rows) == 0})

    def flipping(count):
        return Evaluated(
            graph,
            lambda values: values * np.where((np.arange(len(values)) < count) & (len(values) == rows), -1, 1)[:, None],
        )

    assert check_model(flipping(1), marked, "int8").least_cosine < -0.99
    for count, probes in ((rows // 20, marked), (1, exported[1])):
        with pytest.raises(WrongModel, match="the least allowed in int8"):
            check_model(flipping(count), probes, "int8")
