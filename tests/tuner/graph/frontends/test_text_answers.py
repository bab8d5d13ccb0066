"""Every method that takes text, against sentence-transformers and transformers' pipelines."""

import numpy as np
import pytest
from graphs import model_bundle
from models import upload_of
from originals import made
from text_answers import EMBED_OPTIONS, PAIRS, QUERY, REAL, SENTENCES, TEXTS, answers
from text_models import Interpreted

import ragtune
from ragtune.runtime.text import TextCodec
from tuner.graph.check import check_model, make_probes
from tuner.graph.frontends import import_model


def compiled(imported):
    return ragtune.load(model_bundle(imported.graph, "float32", imported.text, imported.tokenizer))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return made(tmp_path_factory, "usual", "make_text_answers")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return made(tmp_path_factory, "full", "make_text_answers")


def assert_same(found, expected):
    """Lists and dicts of any depth. Floats may differ by rounding."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(found, np.ndarray):
        assert len(found) == len(expected)
        np.testing.assert_allclose(found, np.reshape(expected, found.shape), atol=1e-4, rtol=1e-5)
    elif isinstance(expected, list):
        assert isinstance(found, list)
        for own, wanted in zip(found, expected, strict=True):
            assert_same(own, wanted)
    else:
        assert type(found) is type(expected)
        assert found == (pytest.approx(expected, abs=1e-4, rel=1e-4) if isinstance(expected, float) else expected)


def assert_ranks(model, expected):
    assert_same(model.rank(QUERY, TEXTS), expected["rank"])
    assert_same(model.rank(QUERY, TEXTS, top_k=2), expected["rank"][:2])
    assert model.rank(QUERY, []) == []


def embeds(model, expected):
    for options, vectors in zip(EMBED_OPTIONS, expected["embed"], strict=True):
        assert_same(model.embed(TEXTS, **options), vectors)
        assert model.embed(TEXTS[0], **options).shape == (len(vectors[0]),)
    assert model.embed([], dimensions=3).shape == (0, 3)
    assert_ranks(model, expected)


def scores(model, expected):
    assert_same(model.score(PAIRS), expected["score"])
    assert_same(model.score(PAIRS, prompt="be fair "), expected["prompted"])
    assert_ranks(model, expected)


def embeds_sparse(model, expected):
    vectors = [{at: weight for at, weight in enumerate(row) if weight} for row in expected["weights"]]
    assert_same(model.embed_sparse(TEXTS), vectors)
    assert_same(model.embed_sparse(TEXTS[0]), vectors[0])
    assert model.embed_sparse([]) == []
    assert_ranks(model, expected)


def embeds_tokens(model, expected):
    assert_same(model.embed_tokens(TEXTS), expected["documents"])
    assert_same(model.embed_tokens(TEXTS, is_query=True), expected["queries"])
    assert_same(model.embed_tokens(TEXTS[0]), expected["documents"][0])
    assert model.embed_tokens([], is_query=True) == []
    assert_ranks(model, expected)


def classifies(model, expected, texts=TEXTS):
    assert_same(model.classify(texts), expected["best"])
    assert_same(model.classify(texts, top_k=None), expected["every"])
    assert_same(model.classify(texts[0]), expected["one"])
    assert_same(model.classify([(QUERY, text) for text in texts if text]), expected["pairs"])
    assert_same(model.classify([{"text_pair": texts[0], "text": QUERY}]), expected["pairs"][:1])
    assert model.classify([]) == []


def tags(model, expected, texts=TEXTS):
    assert sum(map(len, expected["entities"])) > 3
    assert_same(model.tag(texts), expected["entities"])
    assert_same(model.tag(texts[0]), expected["entities"][0])
    assert model.tag([]) == []


CASES = {
    **dict.fromkeys(("prompted", "unpooled-prompt", "euclidean", "manhattan", "chat"), embeds),
    **dict.fromkeys(("cross", "dense-head", "yes-no", "yes"), scores),
    **dict.fromkeys(("splade", "splade-old", "splade-onnx"), embeds_sparse),
    **dict.fromkeys(("stanford", "multi-vector", "pylate", "pylate-modernbert", "pylate-unexpanded"), embeds_tokens),
    **dict.fromkeys(("sentiment", "multi-label", "regression", "one-label", "sentiment-onnx"), classifies),
    **dict.fromkeys(("bert-tagger", "roberta-tagger", "xlm-roberta-tagger", "bert-tagger-onnx"), tags),
}


@pytest.mark.parametrize("name", CASES)
def test_an_imported_model_answers_as_its_own_library_does(folder, name, tmp_path):
    CASES[name](Interpreted(import_model(upload_of(folder / name, tmp_path))), answers(folder, name))


@pytest.mark.full
@pytest.mark.parametrize("name", ["unpooled-prompt", "yes-no", "splade", "stanford"])
def test_a_bundle_gives_those_answers_and_passes_the_check(folder, name, tmp_path):
    upload = upload_of(folder / name, tmp_path)
    imported = import_model(upload)
    model = compiled(imported)
    CASES[name](model, answers(folder, name))
    agreement = check_model(model, make_probes(upload, imported))
    assert agreement.reference.startswith("transformers") and agreement.error < 1e-4


@pytest.mark.parametrize(
    ("name", "method", "output", "sequences"),
    [
        ("prompted", "embed", "sentence_embedding", 4),
        ("yes-no", "score", "logits", 2),
        ("sentiment", "classify", "logits", 2),
        ("bert-tagger", "tag", "logits", 4),
        ("splade", "embed_sparse", "sparse_embedding", 4),
        ("pylate", "embed_tokens", "token_embeddings", 4),
    ],
)
def test_a_model_names_its_own_method_and_runs_samples_of_pairs(folder, name, method, output, sequences, tmp_path):
    imported = import_model(upload_of(folder / name, tmp_path))
    text = imported.text
    assert (text.method, text.main_output, text.gives_scores) == (method, output, output == "logits")
    assert len(TextCodec(text, imported.tokenizer).samples(PAIRS[:2])["offsets"]) == sequences + 1


@pytest.mark.full
@pytest.mark.parametrize(("name", "compare"), [("sst2", classifies), ("ner", tags)])
def test_a_real_model_answers_as_its_pipeline_does(real, name, compare, tmp_path):
    compare(Interpreted(import_model(upload_of(REAL[name], tmp_path))), answers(real, name), SENTENCES)


@pytest.mark.full
def test_a_real_language_model_embeds_through_its_chat_template(real, tmp_path):
    imported, expected = import_model(upload_of(REAL["smollm2"], tmp_path)), answers(real, "smollm2")
    codec = TextCodec(imported.text, imported.tokenizer)
    for prompt, rows in zip(("", "Be brief."), expected["ids"], strict=True):
        ids = codec.encode([(text,) for text in SENTENCES], prompt)["input_ids"]
        assert ids.tolist() == [number for row in rows for number in row]
    np.testing.assert_allclose(Interpreted(imported).embed(SENTENCES[0]), expected["vector"], atol=1e-3)
