"""The tests that test_sentence_transformers.py runs in a process of their own, against the library's own models."""

import copy
import functools
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.base.modules import Dense
from sentence_transformers.cross_encoder.evaluation import (
    CrossEncoderClassificationEvaluator,
    CrossEncoderRerankingEvaluator,
)
from sentence_transformers.sentence_transformer.evaluation import (
    EmbeddingSimilarityEvaluator,
    InformationRetrievalEvaluator,
    TripletEvaluator,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import ragtune
from ragtune.integrations.sentence_transformers import load

FOLDER = Path(os.environ["BUNDLES"])
TEXTS = ["the cat sat", "", "  A Dog, barking!", "word " * 40, "naïve café", "rain in spain"]
PAIRS = list(zip(TEXTS[::-1], TEXTS, strict=True))
CLASSES = {"reranker": CrossEncoder, "classifier": CrossEncoder, "splade": SparseEncoder}
pytestmark = pytest.mark.filterwarnings("ignore")


def fresh(name):
    """Ours, and the original."""
    kind = CLASSES.get(name, SentenceTransformer)
    ours = load(FOLDER / f"{name}.ragtune")
    assert isinstance(ours, kind)
    return ours, kind(str(FOLDER / name), device="cpu", local_files_only=True)


both = functools.cache(fresh)


def assert_same(found, expected):
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["plain", "prompted"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalize_embeddings": True, "show_progress_bar": False},
        {"prompt": "say: ", "batch_size": 2},
        {"prompt": "", "show_progress_bar": True, "device": "cpu"},
        {"prompt_name": "query", "convert_to_tensor": True},
        {"truncate_dim": 5, "normalize_embeddings": True},
        {"truncate_dim": 500, "convert_to_numpy": False},
        {"precision": "ubinary"},
        {"output_value": "token_embeddings", "batch_size": 4},
    ],
    ids=str,
)
def test_encode_gives_the_originals_values(name, options):
    ours, original = both(name)
    for inputs in (TEXTS, TEXTS[0], [], np.array(TEXTS), PAIRS):
        assert_same(ours.encode(inputs, **options), original.encode(inputs, **options))


@pytest.mark.parametrize("name", ["plain", "prompted"])
def test_the_rest_of_an_embedder_is_the_originals(name):
    ours, original = both(name)
    for ask in (
        lambda model: model.encode_query(TEXTS),
        lambda model: model.encode_document(TEXTS * 200),
        lambda model: model.similarity(model.encode(TEXTS), model.encode(TEXTS[:2])),
        lambda model: model.encode(TEXTS, output_value=None)[2]["token_embeddings"][:3],
        lambda model: model(model.preprocess(TEXTS))["sentence_embedding"],
    ):
        assert_same(ask(ours), ask(original))
    for ask in (
        lambda model: (model.max_seq_length, model.get_embedding_dimension(), model.similarity_fn_name, model.device),
        lambda model: (model.prompts, model.default_prompt_name),
        lambda model: dict(model.tokenizer(TEXTS, padding=True, truncation=True)),
        lambda model: (model.tokenizer.special_tokens_map, model.tokenizer.decode([5, 9, 70])),
        lambda model: model.preprocess(TEXTS)["input_ids"].tolist(),
    ):
        assert ask(ours) == ask(original)


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
def test_other_kinds_of_tokenizer_spell_their_tokens_as_the_originals_do(family):
    ours, original = (model.tokenizer for model in both(family))
    ids = original(TEXTS, padding=True).input_ids
    assert ours(TEXTS, padding=True).input_ids == ids
    assert ours.batch_decode(ids, skip_special_tokens=True) == original.batch_decode(ids, skip_special_tokens=True)


def test_settings_that_are_changed_take_effect():
    ours, original = fresh("plain")
    dense = Dense(32, 4)
    for model in (ours, original):
        model.max_seq_length = 38
    assert_same(ours.encode(TEXTS), original.encode(TEXTS))
    for model in (ours, original):
        model.prompts["mine"], model.default_prompt_name = "mine: ", "mine"
    assert_same(ours.encode(TEXTS), original.encode(TEXTS))
    for model in (ours, original):
        model.truncate_dim = 8
    assert_same(ours.encode(TEXTS), original.encode(TEXTS))
    assert_same(ours.append(dense).encode(TEXTS), original.append(dense).encode(TEXTS))
    assert ours.get_embedding_dimension() == 4
    with pytest.raises(ragtune.InputError, match="max_seq_length must be a whole number from 1 to 40"):
        ours.max_seq_length = 41


@pytest.mark.parametrize("name", ["reranker", "classifier"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation_fn": torch.nn.Tanh(), "convert_to_tensor": True},
        {"apply_softmax": True, "batch_size": 2},
        {"prompt": "ask: ", "convert_to_numpy": False},
    ],
    ids=str,
)
def test_predict_gives_the_originals_values(name, options):
    ours, original = both(name)
    assert ours.num_labels == original.num_labels
    for inputs in (PAIRS, PAIRS[0], [], np.array(PAIRS)):
        assert_same(ours.predict(inputs, **options), original.predict(inputs, **options))


def test_rank_gives_the_originals_order():
    found, expected = (model.rank("a cat", TEXTS, top_k=4, return_documents=True) for model in both("reranker"))
    assert found == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in expected]


def test_splade_is_a_sparse_encoder():
    ours, original = both("splade")
    for options in ({}, {"max_active_dims": 5}):
        found, expected = (model.encode_query(TEXTS, **options) for model in (ours, original))
        assert found.is_sparse
        assert_same(found.to_dense(), expected.to_dense())
    assert [word for word, _ in ours.decode(found[0])] == [word for word, _ in original.decode(expected[0])]


@pytest.mark.parametrize(
    ("name", "evaluator"),
    [
        ("plain", EmbeddingSimilarityEvaluator(TEXTS, TEXTS[1:] + TEXTS[:1], [0.1, 0.9, 0.4, 0.3, 0.7, 0.2])),
        ("plain", TripletEvaluator(TEXTS[:2], TEXTS[2:4], TEXTS[4:])),
        (
            "prompted",
            InformationRetrievalEvaluator(
                {"q": "a cat", "r": "rain"}, dict(zip("abcdef", TEXTS, strict=True)), {"q": {"a"}, "r": {"f"}}
            ),
        ),
        ("reranker", CrossEncoderRerankingEvaluator([{"query": "cat", "positive": TEXTS[:1], "negative": TEXTS[1:]}])),
        ("classifier", CrossEncoderClassificationEvaluator(PAIRS, [0, 1, 2, 0, 1, 2])),
    ],
)
def test_an_evaluator_gives_the_originals_metrics(name, evaluator, tmp_path):
    ours, original = both(name)
    assert ours.evaluate(evaluator, str(tmp_path)) == pytest.approx(evaluator(original), abs=1e-3)


def test_a_pool_of_processes_encodes():
    ours, _ = fresh("prompted")
    ours.max_seq_length = 9
    assert_same(ours.encode(TEXTS, device=["cpu"], chunk_size=4), ours.encode(TEXTS))


@pytest.mark.parametrize("name", ["prompted", "reranker"])
def test_copies_and_saved_folders_keep_the_settings(name, tmp_path):
    ours = load(FOLDER / f"{name}.ragtune")
    ours.max_seq_length = 9
    if name == "reranker":
        ours.activation_fn = torch.nn.Tanh()

    def answers(model):
        return model.predict(PAIRS) if name == "reranker" else model.encode(TEXTS)

    ours.save(str(tmp_path))
    assert (tmp_path / "model.ragtune").read_bytes() == (FOLDER / f"{name}.ragtune").read_bytes()
    stock = CLASSES.get(name, SentenceTransformer)(str(tmp_path), trust_remote_code=True, local_files_only=True)
    saved = load(tmp_path, threads=3)
    assert saved[0].model.threads == 3
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), saved, stock):
        assert_same(answers(twin), answers(ours))
        twin.max_seq_length = 20
        assert ours.max_seq_length == 9


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda model: model.fit([]), "cannot be trained"),
        (lambda model: MultipleNegativesRankingLoss(model)([model.preprocess(TEXTS)] * 2, None).backward(), "gradient"),
        (lambda model: model.to("cuda"), "cannot move to cuda"),
        (lambda model: model.cuda(1), "cannot move to cuda:1"),
        (lambda model: model.encode(TEXTS, device="cuda:0"), "cannot move"),
        (lambda model: model.encode(TEXTS, device="mps", output_value=None), "cannot move"),
        (lambda model: model.encode(TEXTS, device=["cuda:0"]), "cannot move"),
        (lambda model: model.half(), "cannot become torch.float16"),
        (lambda model: model.set_pooling_include_prompt(False), "pooling cannot change"),
        (lambda model: setattr(model, "tokenizer", None), "cannot be replaced"),
        (lambda model: model.encode(TEXTS, processing_kwargs={"text": {"max_length": 4}}), "processing_kwargs"),
        (lambda model: model.encode(["fine", None]), r"texts\[1\] must be a string"),
        (lambda model: load(FOLDER / "colbert.ragtune"), "embed_tokens"),
        (lambda model: load(FOLDER / "plain"), "cannot read .*model.ragtune"),
    ],
)
def test_what_a_bundle_cannot_do_is_refused(attempt, message):
    with pytest.raises(ragtune.RagtuneError, match=message):
        attempt(both("plain")[0])


def test_a_bundle_of_the_first_release_encodes_and_guesses_nothing():
    model = load(FOLDER / "old.ragtune")
    vectors = model.encode(TEXTS)
    assert_same(vectors, ragtune.load(FOLDER / "old.ragtune").embed(TEXTS))
    for attempt in (lambda: model.encode_query(TEXTS), lambda: model.similarity(vectors, vectors)):
        with pytest.raises(ragtune.InputError, match=r"release 0\.1\.0"):
            attempt()
    model.similarity_fn_name = "dot"
    assert_same(model.similarity(vectors, vectors).numpy(), vectors @ vectors.T)
