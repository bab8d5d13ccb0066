"""How requests share calls of a real model. A test holds the model's thread, so that a queue forms."""

import asyncio
import threading

import numpy as np
import pytest
from hosting import tiny_bundle

import ragtune
from ragtune.host.batcher import Batcher


@pytest.fixture(scope="module")
def model():
    return ragtune.load(tiny_bundle())


def run_together(requests, budget, cores=1, cancelled=()):
    """Each request is a model and its tokens. The first is alone, and the others come while it runs."""
    batches, running, queued = [], threading.Event(), threading.Event()

    def observe(sequences, tokens, seconds):
        batches.append((sequences, tokens))
        running.set()
        queued.wait(60)

    async def run():
        def start(model, tokens):
            return asyncio.create_task(batcher.rows(model, model.manifest.text.embedding, tokens))

        tasks = [start(*requests[0])]
        assert await asyncio.to_thread(running.wait, 60)
        tasks += [start(*request) for request in requests[1:]]
        await asyncio.sleep(0)
        for at in cancelled:
            tasks[at].cancel()
        await asyncio.sleep(0)
        queued.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    batcher = Batcher(budget, cores, observe)
    try:
        return asyncio.run(run()), batches
    finally:
        batcher.close()


def of_lengths(model, *lengths):
    return model, model.codec.texts(["a " * (length - 2) for length in lengths])


def test_a_lone_request_runs_at_once_and_those_behind_it_share_batches_up_to_the_budget(model):
    _, batches = run_together([of_lengths(model, length) for length in (3, 5, 6, 9, 4, 24, 3)], 20)
    assert batches == [(1, 3), (3, 20), (1, 4), (1, 24), (1, 3)]


@pytest.mark.parametrize(
    ("behind", "expected"),
    [
        ([[20]] * 8, [(4, 80, 1), (4, 80, 1)]),
        ([[20]] * 3, [(3, 60, 2)]),
        ([[20] * 10, [5]], [(11, 205, 2)]),
    ],
    ids=["enough for each", "too little to divide", "one large request"],
)
def test_cores_get_batches_of_their_own_only_if_that_keeps_all_of_them_busy(model, behind, expected, monkeypatch):
    calls, call, both = [], ragtune.Model.__call__, threading.Barrier(2, timeout=60)

    def noting(self, **arguments):
        calls.append((len(arguments["offsets"]) - 1, arguments["offsets"][-1], self.threads))
        if self.threads == 1:
            both.wait()
        return call(self, **arguments)

    monkeypatch.setattr(ragtune.Model, "__call__", noting)
    run_together([of_lengths(model, *lengths) for lengths in [[3], *behind]], 1000, cores=2)
    assert calls == [(1, 3, 2), *expected]


def test_a_large_request_lets_a_later_one_pass(model):
    _, batches = run_together([of_lengths(model, 3), of_lengths(model, *[10] * 6), of_lengths(model, 7)], 20)
    assert batches == [(1, 3), (2, 20), (1, 7), (2, 20), (2, 20)]


def test_what_is_left_of_a_cancelled_request_is_not_computed(model):
    requests = [of_lengths(model, *[10] * 6), of_lengths(model, 5), of_lengths(model, 7)]
    _, batches = run_together(requests, 20, cancelled=[0, 1])
    assert batches == [(2, 20), (1, 7)]


def test_two_models_share_no_batch(model):
    other = ragtune.load(tiny_bundle())
    _, batches = run_together([of_lengths(each, 4) for each in (model, model, model, other)], 100)
    assert batches == [(1, 4), (2, 8), (1, 4)]


@pytest.mark.parametrize(("budget", "cores"), [(1, 1), (25, 2), (1000, 1), (1000, 3)])
def test_each_request_gets_its_own_rows_whatever_its_neighbours_prompts(model, budget, cores):
    random = np.random.default_rng(budget)
    texts = [
        [" ".join(random.choice(list("abcdefg"), random.integers(30))) for _ in range(random.integers(1, 6))]
        for _ in range(20)
    ]
    prompts = random.choice(["", "q u "], 20).tolist()
    asked = list(zip(texts, prompts, strict=True))
    requests = [(model, model.codec.encode([(text,) for text in own], prompt)) for own, prompt in asked]
    for rows, (own, prompt) in zip(run_together(requests, budget, cores)[0], asked, strict=True):
        np.testing.assert_allclose(rows, model.embed(own, prompt=prompt), atol=1e-5)


def test_a_request_that_the_model_refuses_fails_alone(model):
    requests = [of_lengths(model, length) for length in (3, 4, 5, 6)]
    requests[2][1]["input_ids"][1] = 10**6
    results, _ = run_together(requests, 100)
    assert isinstance(results[2], ragtune.InputError) and "input_ids[1] is 1000000" in str(results[2])
    np.testing.assert_allclose(np.concatenate([results[1], results[3]]), model.embed(["a a", "a a a a"]), atol=1e-5)
