"""A model's exported library gives Python's bytes, and survives bad input and bad weights."""

import functools
import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from archives import unzipped, with_matching_digest, zipped
from c_libraries import BAD_ARGUMENT, BAD_WEIGHTS, STRICT, Failure, open_library, run, run_example
from cpus import HOST
from cpus import bundle as kernel_bundle
from graphs import decoder, encoder, model_bundle, offsets_of
from manual import ROOT, steps
from models import upload_of
from originals import REAL, TEXTS

import ragtune
from ragtune.integrations.c import export
from ragtune.runtime.chunking import Chunking
from ragtune.runtime.model_bundle import ModelParts
from ragtune.runtime.parameters import pack_parameters
from tuner.graph.builder import Builder
from tuner.graph.compiler import compile_graph
from tuner.graph.frontends import import_model
from tuner.graph.ir import TOKENS, TensorType

RELEASES = sorted((ROOT / "tests/compatibility/releases").iterdir())
CLIENT = Path(__file__).with_name("client.c")
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


@functools.cache
def tiny():
    """With a tuned chunking, an optional input, and positions that skip the id 1."""
    compiled = compile_graph(encoder(layers=1, relative=True))
    kernels = [kernel_bundle(each) for each in compiled.kernels]
    parts = ModelParts(
        {"kind": "model"}, compiled.steps, kernels, chunkings={HOST.device_class: Chunking(chunk_tokens=9)}
    )
    return parts.to_bytes(pack_parameters(compiled.parameters))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export(tiny(), tmp_path_factory.mktemp("c"))[0].parent


def batch(lengths):
    return {"input_ids": np.random.default_rng(0).integers(0, 50, sum(lengths)), "offsets": offsets_of(lengths)}


def assert_gives_pythons_bytes(bundle, folder, batches):
    for threads in (1, 3):
        model = ragtune.load(bundle, threads=threads)
        with open_library(folder, threads=threads) as handle:
            assert handle.device_class == model.libraries[0].target.device_class
            for given in batches:
                for names in [model.outputs, *([name] for name in model.outputs)]:
                    assert handle.results(given, names) == [each.tobytes() for each in model(**given, output=names)]


def test_any_of_its_outputs_has_pythons_bytes(folder):
    batches = [batch(lengths) for lengths in ([], [0], [1], [0, 0, 38, 0], [7, 1, 33, 0, 12, 38, 2] * 9)]
    assert_gives_pythons_bytes(tiny(), folder, [*batches, batch([5, 4]) | {"token_type_ids": np.arange(9) % 2}])
    assert "last_hidden_state, 256 values" in run_example(folder)


def table_and_layer(dtype, name="input_ids"):
    rng, b = np.random.default_rng(0), Builder()
    table, weight = (rng.standard_normal(shape) for shape in ((50, 32), (48, 32)))
    table[:, :4] = [1e-6, -3e-8, 0, 60000]  # float16's smallest numbers and its largest are widened apart
    x = b.add("gather", b.constant(table.astype(dtype)), b.input(name, TensorType((TOKENS,), "int64")))
    return b.finish({"out": b.add("linear", x, b.constant(weight.astype(dtype))), "rows": x})


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        (np.float16, "float32"),
        (np.float32, "int8"),
        pytest.param(ml_dtypes.bfloat16, "bfloat16", marks=pytest.mark.full),
    ],
)
def test_narrow_weights_are_widened_as_python_does_it(tmp_path, dtype, precision):
    export(bundle := model_bundle(table_and_layer(dtype), precision), tmp_path)
    assert_gives_pythons_bytes(bundle, tmp_path, [batch([30, 9])])


def test_any_name_stays_text_and_an_output_may_be_an_input_or_have_two_names(tmp_path):
    name, b = '*/ "é" ??/ \\\n#error $inputs %n', Builder()
    x = b.input(name, TensorType((TOKENS, 4), "float32"))
    y = b.add("pool", x, how="mean")
    export(bundle := model_bundle(b.finish({f"{name}!": y, "again": y, "same": x})), tmp_path)
    assert_gives_pythons_bytes(
        bundle, tmp_path, [{name: np.arange(12, dtype="f4").reshape(3, 4), "offsets": [0, 1, 3]}]
    )
    assert f"{name}!, 8 values" in run_example(tmp_path)


@pytest.mark.full
def test_a_last_layer_that_computes_one_token_has_pythons_bytes(tmp_path):
    export(bundle := model_bundle(decoder(layers=1, causal=True)), tmp_path)
    assert_gives_pythons_bytes(bundle, tmp_path, [batch([30, 9, 1] * 20)])


@pytest.mark.filterwarnings("ignore:this CPU lacks")
@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_an_earlier_releases_bundles_export(release, tmp_path):
    export(release / "model.ragtune", tmp_path / "model")
    assert_gives_pythons_bytes(release / "model.ragtune", tmp_path / "model", [batch([5, 0, 20] * 30)])
    export(release / "kernel.ragtune", tmp_path / "kernel")
    x, weight, bias = (np.random.default_rng(0).standard_normal(shape, "f4") for shape in ((5, 8), (12, 8), 12))
    expected = ragtune.load(release / "kernel.ragtune")(x=x, weight=weight, bias=bias, offsets=[0, 2, 5])
    with open_library(tmp_path / "kernel") as handle, handle.bind({"weight": weight, "bias": bias}) as bound:
        assert bound.results({"x": x, "offsets": [0, 2, 5]}, ["out"]) == [expected.tobytes()]


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"input_ids": [1, 50], "offsets": [0, 2]}, r"input_ids\[1\] is 50, but the model knows the ids 0 to 49"),
        ({"input_ids": [-1], "offsets": [0, 1]}, r"input_ids\[0\] is -1"),
        (batch([2]) | {"token_type_ids": [0, 2]}, r"token_type_ids\[1\] is 2"),
        (batch([2]) | {"attention_mask": [1, 1]}, "attention_mask is unknown"),
        (batch([3, 39]), "sequence 1 has 39 tokens, but the model has positions for 38"),
        ({"input_ids": np.zeros(4, "i4"), "offsets": [0, 4]}, "input_ids must have 32 bytes, not 16"),
        ({"offsets": [0, 4]}, "input_ids is missing"),
    ],
)
def test_bad_input_is_refused(folder, given, problem):
    with open_library(folder) as handle, pytest.raises(Failure, match=problem) as failure:
        handle.call(given, {"sentence_embedding": np.zeros(64, "f4")})
    assert failure.value.status == BAD_ARGUMENT


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda path, good: None, "cannot open the weights .*bad: No such file"),
        (lambda path, good: path.mkdir(), "is not a file"),
        (lambda path, good: os.mkfifo(path), "is not a file"),
        (lambda path, good: path.write_bytes(b""), "is cut off: it has 0 bytes"),
        (lambda path, good: path.write_bytes(good[:-1]), "is cut off"),
        (lambda path, good: path.write_bytes(good + b"\0"), "is damaged"),
        (lambda path, good: path.write_bytes(flipped(good, len(good) // 2)), "does not match its checksum"),
        (lambda path, good: path.write_bytes(flipped(good, len(good) - 1)), "does not match its checksum"),
        (lambda path, good: path.write_bytes(tiny()), "is not a weights file"),
        (lambda path, good: export(RELEASES[0] / "model.ragtune", path.parent)[2].rename(path), "another model's"),
    ],
)
def test_bad_weights_are_refused_with_the_cause(folder, tmp_path, make, problem):
    make(tmp_path / "bad", (folder / "weights").read_bytes())
    with pytest.raises(Failure, match=problem) as failure:
        open_library(folder, tmp_path / "bad")
    assert failure.value.status == BAD_WEIGHTS


def test_the_weights_file_may_be_emptied_once_it_is_open(folder, tmp_path):
    (tmp_path / "copy").write_bytes((folder / "weights").read_bytes())
    with open_library(folder, tmp_path / "copy") as handle:
        (tmp_path / "copy").write_bytes(b"")
        assert handle.results(batch([9]), ["last_hidden_state"]) == [ragtune.load(tiny())(**batch([9])).tobytes()]


def build_program(folder, source, flags=""):
    linking = ["-I.", "-L.", "-lragtune_bundle", "-Wl,-rpath,$ORIGIN", "-pthread"]
    run("cc", *STRICT.split(), *flags.split(), source, "-o", "client", *linking, cwd=folder)
    return folder / "client"


def embed_in_c(folder, tokens, rounds, flags=""):
    """The bytes of the vectors. See client.c for all that it checks on the way."""
    for name in ("input_ids", "offsets"):
        tokens[name].tofile(folder / name)
    run(build_program(folder, CLIENT, flags), rounds, cwd=folder, env={})
    return (folder / "vectors").read_bytes()


@pytest.mark.parametrize("flags", ["", pytest.param(SANITIZERS, marks=pytest.mark.full)], ids=["plain", "sanitized"])
def test_a_c_program_with_threads_opens_and_closes_it_without_a_leak(tmp_path, monkeypatch, flags):
    bundle, given = tiny(), batch([7, 1, 33, 0, 12, 38, 2] * 3)
    if flags:
        monkeypatch.setenv("CC", f"cc {flags}")
    export(bundle, tmp_path)
    assert (
        embed_in_c(tmp_path, given, 20, flags) == ragtune.load(bundle)(**given, output="sentence_embedding").tobytes()
    )


@pytest.mark.full
def test_minilm_runs_from_c_and_gives_pythons_vectors(tmp_path):
    imported = import_model(upload_of(REAL["minilm"], tmp_path))
    export(bundle := model_bundle(imported.graph, "float32", imported.text, imported.tokenizer), tmp_path)
    model = ragtune.load(bundle, threads=2)
    vectors = np.frombuffer(embed_in_c(tmp_path, model.codec.texts(TEXTS), 2), np.float32)
    np.testing.assert_array_equal(vectors.reshape(-1, 384), model.embed(TEXTS))

    (tmp_path / "main.c").write_text(next(step.text for step in steps("c") if step.language == "c"))
    one, other = model.embed(["a sentence", "another"])
    assert float(run(build_program(tmp_path, "main.c")).split()[-1]) == pytest.approx(one @ other, abs=1e-5)


def test_a_model_that_runs_partly_on_an_fpga_is_refused(tmp_path):
    files = unzipped(tiny())
    graph = json.loads(files["graph.json"])
    graph["calls"][-1]["accelerator"] = "fpga"
    with pytest.raises(ragtune.BundleError, match="part of this model runs on an FPGA"):
        export(zipped(with_matching_digest(files, "graph.json", json.dumps(graph).encode())), tmp_path)
