"""Whatever has happened to a bundle, `load` opens it or raises an error of ours."""

import contextlib
import functools
import json

import pytest
from archives import unzipped, with_matching_digest, zipped
from cpus import bundle, operator
from expressions import expression
from fuzzing import edited, fuzz, spliced
from graphs import model_bundle
from hosting import tiny_bundle
from hypothesis import strategies as st

import ragtune
from ragtune.runtime.model_bundle import PARAMETERS
from tuner.graph.builder import Builder
from tuner.graph.ir import TOKENS, TensorType

pytestmark = pytest.mark.filterwarnings("ignore:this CPU lacks")


@functools.cache
def built(kind):
    if kind == "kernel":
        return bundle(operator("linear", in_features=70, out_features=83, bias=True, activation="gelu"))
    if kind == "format 3":
        inputs = {"x": {"dims": ["j"], "dtype": "int8"}, "at": {"dims": ["j"], "index_into": "n", "skip": -1}, "s": []}
        compute = ["place[b] = argmax(j, x[j])", "total[at[j]] += s * x[j]"]
        return bundle(expression({"j": "offsets", "n": {"typical": 9}}, inputs, *compute, outputs=["place", "total"]))
    if kind == "pages":
        return bundle(operator("paged_attention", heads=1, head_dim=8, page_size=4, lse=True))
    b = Builder()
    rows = b.add("gather", b.constant([[0.5] * 8] * 5), b.input("input_ids", TensorType((TOKENS,), "int64")))
    return model_bundle(b.finish({"y": b.add("linear", rows, b.constant([[0.25] * 8] * 4))}))


def members(kind):
    return unzipped(built(kind))


def assert_opens_or_is_refused(content):
    try:
        assert repr(ragtune.load(content, threads=1)).startswith("<ragtune.")
    except ragtune.InputError as error:
        assert str(error)


def model_with(path, content):
    return zipped(with_matching_digest(members("model"), path, content))


KINDS = st.sampled_from(["kernel", "format 3", "pages", "model"])


@fuzz(80, 1000)
def test_damage_is_refused_or_changes_nothing(draw):
    whole = built(draw(KINDS))
    at = draw(st.integers(0, len(whole) - 1) | st.integers(len(whole) - 400, len(whole) - 1))
    piece = draw(st.binary(max_size=8))
    damaged = whole[:at] + piece + whole[at + draw(st.sampled_from([len(piece), 0, 1, len(whole)])) :]
    with contextlib.suppress(ragtune.BundleError):
        assert ragtune.load(damaged).manifest == ragtune.load(whole).manifest


@fuzz(150, 2500)
def test_an_edited_manifest_opens_or_is_refused(draw):
    files = members(draw(KINDS))
    manifest = edited(draw, json.loads(files["manifest.json"]))
    assert_opens_or_is_refused(zipped(files | {"manifest.json": json.dumps(manifest)}))


@fuzz(80, 1500)
def test_an_edited_graph_opens_or_is_refused(draw):
    graph = edited(draw, json.loads(members("model")["graph.json"]))
    assert_opens_or_is_refused(model_with("graph.json", json.dumps(graph).encode()))


@pytest.mark.parametrize(
    "edit", [{"prompt": "\ud800"}, {"prompts": {"query": "a\udc00"}}, {"chat": {"plain": ["\ud800", {"role": "user"}]}}]
)
def test_a_setting_for_text_that_is_not_unicode_is_refused(edit):
    files = members("model")
    manifest = json.loads(files["manifest.json"]) | {"text": {"max_length": 8, "embedding": "y"} | edit}
    with pytest.raises(ragtune.InputError, match=rf"text\.{next(iter(edit))}.*unicode"):
        ragtune.load(zipped(files | {"manifest.json": json.dumps(manifest)}))


@pytest.mark.full
@fuzz(20, 600)
def test_edited_settings_for_text_work_or_are_refused(draw):
    files = unzipped(tiny_bundle(labels := draw(st.integers(0, 1))))
    manifest = json.loads(files["manifest.json"])
    manifest["text"] = edited(draw, manifest["text"])
    try:
        model = ragtune.load(zipped(files | {"manifest.json": json.dumps(manifest)}), threads=1)
        answers = model.rank("a", ["b c", "d " * 99]) if labels else model.embed(["b c", "d " * 99])
    except ragtune.InputError as error:
        assert str(error)
    else:
        assert len(answers) == 2


@fuzz(50, 1000)
def test_edited_parameters_open_or_are_refused(draw):
    content = members("model")[PARAMETERS]
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(edited(draw, json.loads(content[8:end]))).encode()
    other = len(header).to_bytes(8, "little") + header + content[end:]
    if draw(st.booleans()):
        other = spliced(draw, content, st.binary(max_size=4))
    assert_opens_or_is_refused(model_with(PARAMETERS, other))


def test_a_kernel_that_has_lost_an_input_is_refused_before_its_weights_are_packed():
    files = members("model")
    manifest = json.loads(files["manifest.json"])
    del manifest["kernels"][1]["signature"]["inputs"][0]
    with pytest.raises(ragtune.BundleError, match="inputs are not the operator's"):
        ragtune.load(zipped(files | {"manifest.json": json.dumps(manifest)}))


def test_a_graph_cannot_ask_for_billions_of_buffers():
    graph = json.loads(members("model")["graph.json"])
    graph["values"][graph["calls"][0]["output"]]["slot"] = 2**31
    with pytest.raises(ragtune.BundleError, match="more buffers than values"):
        ragtune.load(model_with("graph.json", json.dumps(graph).encode()))


@pytest.mark.parametrize("kind", ["kernel", "model"])
def test_a_missing_member_is_refused(kind):
    for name in (files := members(kind)):
        with pytest.raises(ragtune.BundleError):
            ragtune.load(zipped({other: content for other, content in files.items() if other != name}))


@pytest.mark.parametrize("dims", [[], [83]])
def test_a_packed_argument_that_has_lost_its_rows_is_refused(dims):
    files = members("kernel")
    manifest = json.loads(files["manifest.json"])
    manifest["signature"]["outputs"][0]["dims"] = dims
    with pytest.raises(ragtune.BundleError, match="out is packed, but no offsets give its rows"):
        ragtune.load(zipped(files | {"manifest.json": json.dumps(manifest)}))
