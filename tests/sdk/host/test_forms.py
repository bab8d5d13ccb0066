"""The server's routes, through the clients that people use, against the model's own methods."""

import cohere
import numpy as np
import openai
import pytest
from hosting import hosted, tiny_bundle
from huggingface_hub import InferenceClient
from scipy.special import expit, softmax

import ragtune

TEXTS = ["the cat sat", "", "Größe 猫 🙂", "a b c " * 40, "one more, with a comma"]
KEY = "s3cret"


def served(tmp_path_factory, labels, *options):
    path = tmp_path_factory.mktemp("bundle") / "my model.ragtune"
    path.write_bytes(tiny_bundle(labels))
    with hosted(path, *options) as host:
        host.model = ragtune.load(path)
        yield host


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    for host in served(tmp_path_factory, 0, "--api-key", KEY, "--max-batch-tokens", 30, "--max-inputs", 50):
        host.http.headers["Authorization"] = f"Bearer {KEY}"
        yield host


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    yield from served(tmp_path_factory, 1, "--max-body-bytes", 10_000)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    yield from served(tmp_path_factory, 3)


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 5, "user": "me"}])
def test_openais_client_gets_the_models_vectors(embedder, options):
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key=KEY) as client:
        answer = client.embeddings.create(input=TEXTS, model="text-embedding-3-small", **options)
        [one] = client.embeddings.create(input=TEXTS[0], model="any", **options).data
    expected = embedder.model.embed(TEXTS, dimensions=options.get("dimensions"), normalize=True)
    close([each.embedding for each in answer.data], expected)
    close(one.embedding, expected[0])
    assert [each.index for each in answer.data] == list(range(5)) and answer.model == "text-embedding-3-small"
    assert (
        answer.usage.prompt_tokens == answer.usage.total_tokens == len(embedder.model.codec.texts(TEXTS)["input_ids"])
    )


def test_openais_client_raises_its_own_errors(embedder):
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key=KEY, max_retries=0) as client:
        with pytest.raises(openai.BadRequestError, match="token ids may be another tokenizer's") as raised:
            client.embeddings.create(input=[[5, 6]], model="any")
        assert raised.value.type == "invalid_request_error"
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="s3cre").embeddings.create(input="a", model="any")


@pytest.mark.parametrize("path", ["", "/embed"])
def test_the_hubs_client_extracts_features(embedder, path):
    client, model = InferenceClient(embedder.url + path, token=KEY), embedder.model
    close(client.feature_extraction(TEXTS[0]), model.embed(TEXTS[:1]))
    options = {"prompt_name": "query", "dimensions": 7, "normalize": False}
    close(client.feature_extraction(TEXTS, truncate=True, **options), model.embed(TEXTS, **options))


def test_the_hubs_client_compares_sentences_and_asks_after_the_server(embedder):
    client, vectors = InferenceClient(embedder.url, provider="hf-inference", token=KEY), embedder.model.embed(TEXTS)
    close(client.sentence_similarity(TEXTS[0], TEXTS[1:]), vectors[1:] @ vectors[0])
    assert client.get_endpoint_info()["max_input_length"] == 24


@pytest.mark.parametrize("path", ["", "/predict"])
def test_the_hubs_client_classifies(classifier, path):
    client = InferenceClient(classifier.url + path, token="unused")
    expected = classifier.model.classify(TEXTS[0], top_k=None)
    for options, count in [({}, 3), ({"top_k": 2, "function_to_apply": "softmax"}, 2)]:
        found = client.text_classification(TEXTS[0], **options)
        assert [each.label for each in found] == [each["label"] for each in expected[:count]]
        close([each.score for each in found], [each["score"] for each in expected[:count]])


def test_predict_takes_a_text_a_pair_or_a_batch(classifier):
    def scores(labels):
        return [each["score"] for each in labels]

    single, pair = map(scores, classifier.model.classify(["a cat", ("a cat", "a dog")], top_k=None))
    close(scores(classifier.post("/predict", inputs="a cat")), single)
    close(scores(classifier.post("/predict", inputs=["a cat", "a dog"])), pair)
    close(list(map(scores, classifier.post("/predict", inputs=[["a cat"], ["a cat", "a dog"]]))), [single, pair])
    raw = scores(classifier.post("/predict", inputs="a cat", raw_scores=True))
    close(softmax(raw), single)
    assert abs(sum(raw) - 1) > 1e-3


def test_a_cross_encoder_ranks_in_both_forms(reranker):
    model = reranker.model
    logits = model(**model.arguments_for(model.codec.pairs([("a cat", text) for text in TEXTS])))[:, 0]
    order = np.argsort(-logits).tolist()
    for client in (cohere.Client("unused", base_url=reranker.url), cohere.ClientV2("unused", base_url=reranker.url)):
        results = client.rerank(model="any", query="a cat", documents=TEXTS, top_n=3).results
        assert [each.index for each in results] == order[:3]
        close([each.relevance_score for each in results], expit(logits[order[:3]]))
    documents = [{"text": text, "id": at} for at, text in enumerate(TEXTS)]
    results = reranker.post("/v1/rerank", query="a cat", documents=documents, return_documents=True)["results"]
    assert [each["document"]["text"] for each in results] == [TEXTS[at] for at in order]
    found = reranker.post("/rerank", query="a cat", texts=TEXTS, raw_scores=True, return_text=True)
    assert [(each["index"], each["text"]) for each in found] == [(at, TEXTS[at]) for at in order]
    close([each["score"] for each in found], logits[order])


def test_an_embedder_ranks_by_its_similarity(embedder):
    found, expected = embedder.post("/rerank", query="a cat", texts=TEXTS), embedder.model.rank("a cat", TEXTS)
    assert [each["index"] for each in found] == [each["corpus_id"] for each in expected]
    close([each["score"] for each in found], [each["score"] for each in expected])


def test_only_a_text_that_would_be_cut_is_refused_without_truncation(embedder):
    fits = "a " * 22
    assert len(embedder.model.codec.texts([fits])["input_ids"]) == 24
    close(embedder.post("/embed", inputs=[fits], truncate=False), embedder.model.embed([fits]))
    response = embedder.http.post("/embed", json={"inputs": [fits, fits + "a"], "truncate": False})
    assert response.status_code == 413 and "input 1 is longer than the model's 24 tokens" in response.text


@pytest.mark.parametrize(
    ("server", "path", "body", "status", "cause"),
    [
        ("embedder", "/embed", b"{", 400, "not JSON"),
        ("embedder", "/embed", b"\xff\xfe\xfd", 400, "not JSON"),
        ("embedder", "/embed", b"[" * 100_000, 400, "not JSON"),
        ("embedder", "/", b"[]", 422, "must be a JSON object"),
        ("embedder", "/embed", b'{"inputs": ["a", "\\ud800"]}', 422, "inputs[1] is not valid Unicode"),
        ("embedder", "/embed", b'{"inputs": "a", "\\ud800": 1}', 422, "must be a valid string"),
        ("embedder", "/embed", {}, 422, "inputs is required"),
        ("embedder", "/embed", {"inputs": []}, 422, "at least one text"),
        ("embedder", "/embed", {"inputs": ["a", None]}, 422, "inputs[1] must be a string"),
        ("embedder", "/embed", {"inputs": ["a"] * 51}, 413, "51 items, and the limit is 50"),
        ("embedder", "/embed", {"inputs": "a", "prompt_name": "other"}, 422, "no prompt named 'other'"),
        ("embedder", "/embed", {"inputs": "a", "truncation_direction": "left"}, 422, "'left' is not supported"),
        ("embedder", "/v1/embeddings", {"input": "a", "dimensions": 33}, 400, "from 1 to 32"),
        ("embedder", "/v1/embeddings", {"input": "a", "dimensions": True}, 400, "dimensions: must be a valid integer"),
        ("embedder", "/v1/embeddings", {"input": "a", "colour": 1}, 400, "unknown field colour"),
        ("embedder", "/predict", {"inputs": "a"}, 422, "no labels"),
        ("reranker", "/v1/embeddings", {"input": "a"}, 400, "no embeddings"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": [{"title": "b"}]}, 400, "documents[0] must be"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": "b"}, 400, "documents must be a list"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": ["b"], "top_n": 0}, 400, "top_n"),
        ("reranker", "/rerank", {"query": "a" * 10_000, "texts": ["b"]}, 413, "limit of 10,000 bytes"),
        ("reranker", "/rerank", {"query": "a" * 3000, "texts": ["b"] * 10}, 413, "30,010 characters"),
        ("classifier", "/rerank", {"query": "a", "texts": ["b"]}, 422, "3 labels"),
        ("classifier", "/predict", {"inputs": ["a", "b", "c"]}, 422, "a text or a pair, not 3"),
    ],
)
def test_a_bad_request_is_told_why(request, server, path, body, status, cause):
    response = request.getfixturevalue(server).http.post(
        path, **{"content" if isinstance(body, bytes) else "json": body}
    )
    assert response.status_code == status and cause in response.text, response.text


def test_a_body_of_no_stated_length_meets_the_limit_too(reranker):
    assert reranker.http.post("/rerank", content=(b" " * 3000 for _ in range(4))).status_code == 413


def test_only_health_and_metrics_need_no_key(embedder):
    def status(method, path):
        return embedder.http.request(method, path, headers={"Authorization": "Bearer é".encode()}).status_code

    assert [status("GET", path) for path in ("/health", "/metrics", "/lengths", "/info")] == [200, 200, 401, 401]
    assert {status("POST", path) for path in ("/", "/embed", "/rerank", "/predict", "/v1/rerank")} == {401}


@pytest.mark.parametrize("headers", [{"Origin": "https://other.example"}, {"Host": "other.example"}])
def test_with_no_key_a_web_page_cannot_use_it(classifier, headers):
    assert classifier.url.startswith("http://127.0.0.1:")
    assert classifier.http.post("/predict", json={"inputs": "a"}, headers=headers).status_code == 403
