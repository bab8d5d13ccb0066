"""A model's bundle, as a user's program meets it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from archives import unzipped, with_matching_digest, zipped
from graphs import assert_runs_right, encoder, model_bundle, offsets_of
from serving import assert_flat_memory, assert_in_a_fork, repeating

import ragtune
from ragtune.runtime.chunking import Chunking
from tuner.graph.evaluate import evaluate

GRAPH = encoder()


@pytest.fixture(scope="module")
def bundle():
    return model_bundle(GRAPH)


@pytest.fixture(scope="module")
def model(bundle):
    return ragtune.load(bundle, threads=2)


def batch(lengths, seed=0):
    return {"input_ids": np.random.default_rng(seed).integers(0, 50, sum(lengths)), "offsets": offsets_of(lengths)}


def changed(bundle, path, change):
    """The bundle with one file changed. A changed graph gets a matching digest, as a faulty writer would give it."""
    files = unzipped(bundle)
    content = change(files[path])
    return zipped(with_matching_digest(files, path, content) if path == "graph.json" else files | {path: content})


@pytest.mark.parametrize("chunk", [1, 16, 384])
@pytest.mark.parametrize("lengths", [[], [0], [1], [0, 0, 40, 0], [7, 1, 33, 0, 12, 40, 2] * 3])
def test_every_output_is_right_however_the_batch_is_cut(model, monkeypatch, lengths, chunk):
    monkeypatch.setattr(model.sequence, "chunking", Chunking(chunk_tokens=chunk))
    given = batch(lengths) | {"token_type_ids": np.arange(sum(lengths)) % 2}
    expected = evaluate(GRAPH, given, given["offsets"])
    assert model.outputs == ("last_hidden_state", "sentence_embedding")
    np.testing.assert_array_equal(model(**given), model(**given, output="last_hidden_state"))
    for name in model.outputs:
        np.testing.assert_allclose(model(**given, output=name), expected[name], atol=1e-4)


def test_positions_skip_the_pad_id_and_attention_takes_a_relative_bias():
    given = batch([5, 0, 38, 9])
    given["input_ids"][[0, 7, 8, 42]] = 1
    offsets = given.pop("offsets")
    model = assert_runs_right(encoder(layers=1, relative=True), given, offsets)
    with pytest.raises(ragtune.InputError, match="39 tokens, but the model has positions for 38"):
        model(**batch([39]))


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 2e-2), ("int8", 6e-2)])
def test_cheaper_precisions_stay_close(precision, tolerance):
    given = batch([5, 40, 9])
    assert_runs_right(encoder(layers=1), given, given.pop("offsets"), tolerance=tolerance, precision=precision)


def test_lists_and_narrow_integers_are_taken_and_token_types_default_to_zero(model):
    expected = model(input_ids=np.array([3, 4, 5]), token_type_ids=np.zeros(3, np.int64), offsets=np.array([0, 1, 3]))
    np.testing.assert_array_equal(model(input_ids=[3, 4, 5], offsets=[0, 1, 3]), expected)
    np.testing.assert_array_equal(
        model(input_ids=np.uint8([3, 0, 4, 0, 5])[::2], offsets=np.int32([0, 1, 3])), expected
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": [1, 50, 2]}, r"input_ids\[1\] is 50, but the model knows the ids 0 to 49"),
        ({"input_ids": [1, 2, -1]}, r"input_ids\[2\] is -1"),
        ({"token_type_ids": [0, 2, 0]}, r"token_type_ids\[1\] is 2"),
        (
            {"input_ids": [1] * 42, "offsets": [0, 1, 42]},
            "sequence 1 has 41 tokens, but the model has positions for 40",
        ),
        ({"input_ids": [[1, 2, 3]]}, r"must have shape \[3\], for the tokens, packed"),
        ({"input_ids": [[1], [2, 3]]}, "one flat list"),
        ({"input_ids": [1.0, 2.0, 3.0]}, "must hold integers"),
        ({"input_ids": None}, "input_ids is missing"),
        ({"offsets": [0, 2, 1, 3]}, "must not decrease"),
        ({"attention_mask": [1, 1, 1]}, "attention_mask is unknown.*no mask"),
        ({"output": "logits"}, "output must be one of last_hidden_state, sentence_embedding"),
    ],
)
def test_bad_input_is_refused_by_name(model, change, message):
    with pytest.raises(ragtune.InputError, match=message):
        model(**{"input_ids": [1, 2, 3], "offsets": [0, 1, 3]} | change)


def test_text_needs_a_model_that_came_with_a_tokenizer(model):
    for method, texts in ((model.embed, ["a"]), (model.score, [("a", "b")])):
        with pytest.raises(ragtune.InputError, match="needs a model that came with a tokenizer"):
            method(texts)


def test_a_batch_is_one_native_call_and_the_libraries_share_their_threads(bundle):
    before = psutil.Process().num_threads()
    model, given = ragtune.load(bundle, threads=3), batch([40] * 100)
    model(**given)
    assert 0 < psutil.Process().num_threads() - before <= 2 < len(model.libraries)
    calls, native = [], model.sequence._function
    model.sequence._function = lambda call: calls.append(call) or native(call)
    model(**given)
    assert len(calls) == 1


def test_scratch_does_not_grow_with_the_batch(bundle):
    model, sizes = ragtune.load(bundle, threads=1), []
    for count in (100, 1000):
        model(**batch([40] * count), output="sentence_embedding")
        sizes.append(len(model.sequence._scratch.idle[0][0]))
    assert sizes[1] < 1.2 * sizes[0]


def test_calls_may_overlap_and_go_on_after_a_fork(model):
    batches = [batch([40, 3, 17] * (seed + 1), seed) for seed in range(8)]
    expected = [model(**each) for each in batches]
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(lambda each: model(**each), batches * 5), expected * 5, strict=True):
            np.testing.assert_array_equal(found, wanted)
    with repeating(lambda: model(**batches[-1])):
        for _ in range(5):
            assert_in_a_fork(lambda: np.testing.assert_array_equal(model(**batches[-1]), expected[-1]))
    with repeating(lambda: list(model.stream(batches))):
        assert_in_a_fork(lambda: np.testing.assert_equal(list(model.stream(batches)), expected))


@pytest.mark.parametrize("calls", [5_000, pytest.param(200_000, marks=pytest.mark.full)])
def test_memory_stays_flat_over_many_calls(model, calls):
    batches = [batch([n, 1]) for n in range(3)]
    assert_flat_memory(lambda number: model(**batches[number % 3], output=model.outputs[number % 2]), calls)


def test_the_typed_loaders_take_only_their_own_kind(bundle):
    assert ragtune.load_model(bundle, threads=3).threads == 3
    with pytest.raises(ragtune.BundleError, match="use load_model"):
        ragtune.load_kernel(bundle)


def test_a_profile_has_a_time_for_each_call(model):
    seconds = model.profile(**batch([40, 30]))
    assert len(seconds) == len(model.steps.calls) and min(seconds) > 0


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        ("parameters.safetensors", lambda old: old[:-1] + bytes([old[-1] ^ 1]), "does not match its digest"),
        ("parameters.safetensors", lambda old: old[:-100], "cut off"),
        ("parameters.safetensors", lambda old: b"\xff" * 8 + old[8:], "damaged"),
        ("graph.json", lambda old: old.replace(b'"kernel": 5', b'"kernel": 1'), "does not fit its kernel"),
        ("graph.json", lambda old: old.replace(b'"kernel": 2', b'"kernel": 99'), "damaged"),
        ("graph.json", lambda old: old.replace(b'"name": "input_ids"', b'"name": "ids"'), "bad graph"),
        ("manifest.json", lambda old: old.replace(b'"format_version": 2', b'"format_version": 9'), "upgrade"),
    ],
)
def test_a_damaged_bundle_is_refused(bundle, path, change, message):
    with pytest.raises(ragtune.BundleError, match=message):
        ragtune.load(changed(bundle, path, change))
