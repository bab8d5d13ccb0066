import itertools
import threading
import time

import numpy as np
import pytest
from graphs import encoder, model_bundle

import ragtune
from ragtune.runtime.stream import Stage, pipeline


def assert_threads_end():
    deadline = time.monotonic() + 30
    while any(thread.name.startswith("ragtune-stream") for thread in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_results_keep_their_order_when_lanes_finish_out_of_it():
    second_is_done = threading.Event()

    def work(item):
        assert item != 0 or second_is_done.wait(30)
        second_is_done.set()
        return item

    assert list(pipeline(range(9), [Stage(work, lanes=2), Stage(str)], depth=3)) == list("012345678")


def test_stages_run_at_once():
    meeting = threading.Barrier(3, timeout=30)

    def meet_at(own):
        return lambda item: (item == own and meeting.wait(), item)[1]

    assert list(pipeline(range(3), [Stage(meet_at(own)) for own in (2, 1, 0)], depth=3)) == [0, 1, 2]


def test_an_endless_source_is_read_only_as_far_as_the_depth():
    source = itertools.count()
    stream = pipeline(source, [Stage(abs)], depth=3)
    assert [next(stream), next(stream)] == [0, 1]
    time.sleep(0.1)
    stream.close()
    assert_threads_end()
    assert next(source) <= 2 + 3


def test_a_result_does_not_wait_for_the_next_item():
    answered = threading.Event()

    def source():
        yield 1
        assert answered.wait(30)

    stream = pipeline(source(), [Stage(abs)], depth=4)
    assert next(stream) == 1
    answered.set()
    assert list(stream) == []


@pytest.mark.parametrize("failing", range(4))
def test_an_error_anywhere_reaches_the_caller_after_the_results_before_it(failing):
    def step(place):
        return lambda item: item if (place, item) != (failing, 3) else {}[f"stage {place}"]

    seen = []
    with pytest.raises(KeyError, match=f"stage {failing}"):
        for result in pipeline(map(step(0), range(50)), [Stage(step(1)), Stage(step(2), 2), Stage(step(3))], 4):
            seen.append(result)
    assert seen == [0, 1, 2]
    assert_threads_end()


def test_a_model_streams_between_the_users_own_stages():
    model = ragtune.load(model_bundle(encoder()))

    def batch(count):
        return {"input_ids": np.arange(count), "offsets": [0, count]}

    found = model.stream([3, 9, 1], before=batch, after=np.sum, output="sentence_embedding")
    assert list(found) == [model(**batch(count), output="sentence_embedding").sum() for count in (3, 9, 1)]
    with pytest.raises(ragtune.InputError, match="41 tokens"):
        list(model.stream(map(batch, [3, 41])))
    with pytest.raises(ragtune.InputError, match="must be a dict"):
        list(model.stream(["text"]))
