"""Mistakes, older bundles and recorded lengths. The front ends' tests compare answers with the originals'."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from models import edit_json, import_path, write_model
from text_models import Interpreted

import ragtune
from ragtune.runtime import text_methods
from ragtune.runtime.text_settings import Text

FIRST_RELEASE = Path(__file__).parents[2] / "compatibility/releases/0.1.0/model.ragtune"


def load(folder):
    return Interpreted(import_path(folder))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("text") / "model", layers=1)
    edit_json(folder / "config_sentence_transformers.json", prompts={"query": "q ", "code": "c "})
    return load(folder)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return load(write_model(tmp_path_factory.mktemp("text") / "model", labels=2, layers=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_name": "passage"}, "no prompt named 'passage': its prompts are 'query', 'document', 'code'"),
        ({"prompt_name": ["query"]}, "prompt_name must be a string, not list"),
        ({"prompt": "a", "prompt_name": "query"}, "not both"),
        ({"prompt": 3}, "prompt must be a string, not int"),
        *(({"dimensions": wrong}, f"from 1 to 32, not {wrong!r}") for wrong in (0, -1, 33, 8.0, True, "8")),
        ({"normalize": "no"}, "normalize must be True or False"),
    ],
)
def test_a_wrong_option_of_embed_is_named(embedder, options, message):
    with pytest.raises(ragtune.InputError, match=message):
        embedder.embed(["a"], **options)


def test_wrong_arguments_of_rank_and_classify_are_named(embedder, classifier):
    for call, message in [
        (lambda: embedder.rank(["a"], ["b"]), "query must be a string, not list"),
        (lambda: embedder.rank("a", "b"), "documents must be a list of strings, not one string"),
        (lambda: embedder.rank("a", ["b", None]), r"documents\[1\] must be a string"),
        (lambda: embedder.rank("a", ["b"], top_k=-1), "top_k must be a whole number from 1, not -1"),
        (lambda: classifier.rank("a", ["b"]), "one score for a pair, and this model has 2 labels"),
        (lambda: classifier.score([("a", "b")], prompt_name="query"), "it has none"),
        (lambda: classifier.classify([("a", "b", "c")]), r"texts\[0\] must be a pair of strings, not 3"),
        (lambda: classifier.classify(["a", {"sentence": "b"}]), r"texts\[1\] must have the key 'text'"),
        (lambda: classifier.classify(["a", 7]), r"texts\[1\] must be a string, not int"),
    ]:
        with pytest.raises(ragtune.InputError, match=message):
            call()


@pytest.mark.parametrize("method", ["classify", "tag", "embed_sparse", "embed_tokens"])
def test_a_method_that_the_model_lacks_points_to_its_own(embedder, method):
    with pytest.raises(ragtune.InputError, match=rf"{method} needs a model that .*it has embed\(\)"):
        getattr(embedder, method)(["a"])


def test_many_texts_are_taken_in_parts_and_from_many_threads(embedder, classifier):
    texts = ["a", "the cat", "b c d"] * (text_methods.TEXTS_AT_ONCE // 3 + 2)
    np.testing.assert_allclose(embedder.embed(iter(texts))[-3:], embedder.embed(texts[:3]), atol=1e-5)
    assert sorted(one["corpus_id"] for one in embedder.rank("a", texts)) == list(range(len(texts)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(classifier.classify, [texts[:3]] * 8)) == [classifier.classify(texts[:3])] * 8
    with pytest.raises(ragtune.InputError, match=rf"texts\[{len(texts)}\]"):
        embedder.embed([*texts, None])


def test_only_settings_that_a_model_uses_raise_its_bundles_format(tmp_path):
    plain = import_path(write_model(tmp_path / "model", layers=1)).text
    assert plain.to_json() == {"max_length": 24, "lower_case": False, "prompt": "", "embedding": "sentence_embedding"}
    edit_json(tmp_path / "model/config_sentence_transformers.json", prompts={"query": "q ", "document": None})
    prompted = import_path(tmp_path / "model").text
    assert prompted.to_json() == plain.to_json() | {"prompts": {"query": "q "}}
    assert (plain.format_needed, prompted.format_needed) == (2, 3)
    assert Text.model_validate(plain.to_json()).is_complete


def test_a_bundle_of_the_first_release_answers_what_it_can_and_otherwise_says_to_tune_again():
    model = ragtune.load(FIRST_RELEASE)
    first = model.embed(["a cat"])[0, :4]
    np.testing.assert_allclose(model.embed("a cat", dimensions=4, normalize=True), first / np.linalg.norm(first))
    for call in (lambda: model.embed("a", prompt_name="query"), lambda: model.rank("a", ["b"])):
        with pytest.raises(ragtune.InputError, match=r"release 0\.1\.0.*tune the model again"):
            call()
    assert not Text.model_validate_json(model.manifest.text.model_dump_json()).is_complete


def test_recorded_lengths_are_a_file_for_drift(cli):
    model = ragtune.load(FIRST_RELEASE)
    model.embed(["before the record"])
    record = model.record_lengths()
    assert model.record_lengths() is record
    for _ in range(100):
        model.embed(["a", ""], dimensions=4)
    model(input_ids=[5, 6, 7], offsets=[0, 2, 3])
    model.profile(input_ids=[5], offsets=[0, 1])
    assert record.shapes() == {"batch_size": {"2": 101}, "histogram": {"1": 1, "2": 101, "3": 100}}
    assert json.loads(record.save(cli.folder / "seen.json").read_text()) == record.shapes()
    report = cli.json("drift", FIRST_RELEASE, "--lengths", "seen.json", "--probe", 0)
    assert report["drifted"] and report["batch_size"]["seen"] == 2
