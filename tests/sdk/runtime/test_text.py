"""The tokens themselves are compared with sentence-transformers' in the front ends' tests."""

import sys

import numpy as np
import psutil
import pytest
from models import write_model
from tokenizers import Tokenizer

from ragtune.errors import BundleError, InputError
from ragtune.runtime.text import TextCodec, packed
from ragtune.runtime.text_settings import Text


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Saved with padding and a length of its own, as many are."""
    saved = Tokenizer.from_file(str(write_model(tmp_path_factory.mktemp("model")) / "tokenizer.json"))
    saved.enable_padding(length=16)
    saved.enable_truncation(4)
    return saved.to_str().encode()


@pytest.fixture
def codec(tokenizer):
    return TextCodec(Text(max_length=8), tokenizer)


def test_texts_are_packed_and_cut_to_the_models_length(codec):
    tokens = codec.texts(["a", "", "a " * 50])
    assert tokens["offsets"].tolist() == [0, 3, 5, 13]
    assert tokens["input_ids"].tolist() == [2, 5, 3, 2, 3, 2, *[5] * 6, 3]
    assert all(values.dtype == np.int64 for values in tokens.values())


def test_the_longer_of_a_pair_is_cut(codec):
    assert codec.pairs([("a", "b " * 50)])["token_type_ids"].tolist() == [0, 0, 0, 1, 1, 1, 1, 1]


def test_any_ordered_collection_will_do(codec):
    for texts in (("a", "b"), np.array(["a", "b"]), iter("ab")):
        assert codec.texts(texts)["input_ids"].tolist() == [2, 5, 3, 2, 6, 3]
    assert codec.pairs(np.array([["a", "b"]]))["input_ids"].tolist() == [2, 5, 3, 6, 3]
    assert codec.texts([])["offsets"].tolist() == codec.pairs([])["offsets"].tolist() == [0]


@pytest.mark.parametrize(
    ("method", "given", "message"),
    [
        ("texts", "a text", "list of strings, not one string"),
        ("texts", None, "not NoneType"),
        ("texts", {"a", "b"}, "not set"),
        ("texts", np.array("a"), "not ndarray"),
        ("texts", ["a", b"b"], r"texts\[1\] must be a string, not bytes"),
        ("texts", [("a", "b")], r"texts\[0\] must be a string, not tuple"),
        ("texts", ["a\ud800"], "lone surrogate at 1"),
        ("pairs", ("ab", "cd"), r"pairs\[0\] must be a pair of strings, not one string"),
        ("pairs", [("a", "b", "c")], "not 3 of them"),
        ("pairs", [("a", 1.0)], r"pairs\[0\]\[1\] must be a string, not float"),
    ],
)
def test_what_is_not_text_is_refused(codec, method, given, message):
    with pytest.raises(InputError, match=message):
        getattr(codec, method)(given)


def test_a_length_too_short_for_the_special_tokens_is_refused(tokenizer):
    with pytest.raises(InputError, match="cannot hold its 3 special"):
        TextCodec(Text(max_length=2), tokenizer).pairs([("a", "b")])


def test_a_damaged_tokenizer_is_refused(tokenizer):
    with pytest.raises(BundleError, match="tokenizer cannot be loaded"):
        TextCodec(Text(max_length=8), tokenizer[:-5])


def test_without_the_library_the_error_names_the_extra(tokenizer, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match="`tokenizers` extra"):
        TextCodec(Text(max_length=8), tokenizer)


def test_a_library_that_is_too_new_is_named(tokenizer, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(InputError, match=r"cannot use tokenizers 1\.0\.1.*,<1"):
        TextCodec(Text(max_length=8), tokenizer)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [3, 8, 9])
def test_long_pairs_are_cut_as_the_tokenizer_cuts_them(tokenizer, side, length):
    own, random = Tokenizer.from_buffer(tokenizer), np.random.default_rng(0)
    own.no_padding()
    own.enable_truncation(length, direction=side)
    counts = [0, 1, 4, 6, 8, 9, 10, 11, 12, 40]
    pairs = [tuple("   ".join(random.choice(list("abcdef"), n)) for n in (a, b)) for a in counts for b in counts]
    tokens = TextCodec(Text(max_length=length), own.to_str().encode()).pairs(pairs)
    expected = packed(own.encode_batch(pairs))
    assert {name: each.tolist() for name, each in tokens.items()} == {
        name: each.tolist() for name, each in expected.items()
    }


def test_a_pair_of_long_texts_takes_no_more_memory_than_their_lengths_explain(codec):
    process = psutil.Process()
    before = process.memory_info().rss
    encodings = codec.plain([("a " * 1000, "b " * 1000)])  # As the tokenizer cuts it, this takes some 800 MiB.
    assert encodings[0].ids == [2, 5, 5, 3, 6, 6, 6, 3] and process.memory_info().rss - before < 100 << 20
