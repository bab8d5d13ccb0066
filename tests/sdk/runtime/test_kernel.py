import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from cpus import assert_matches, bundle, inputs, operator
from serving import assert_flat_memory, assert_in_a_fork, repeating

import ragtune
from ragtune import InputError, load
from ragtune.limits import MAX_THREADS
from ragtune.runtime.executors import cpu
from ragtune.runtime.executors.cpu.convention import POOL_THREADS
from tuner.backends.cpu import linker

ATTENTION = operator("attention", heads=2, head_dim=64)
LINEAR = operator("linear", in_features=70, out_features=83, bias=True, activation="gelu")


@pytest.fixture(scope="module")
def attention():
    return load(bundle(ATTENTION), threads=2)


@pytest.fixture(scope="module")
def linear():
    return load(bundle(LINEAR))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": [1, 3]}, "offsets must start at 0, not 1"),
        ({"offsets": [0, 5, 3]}, r"offsets must not decrease: offsets\[2\] is 3 after 5"),
        ({"offsets": [0, -1]}, r"offsets\[1\] is -1 after 0"),
        ({"offsets": [0] * 500 + [9, 3]}, r"offsets\[501\] is 3 after 9"),
        ({"offsets": np.array([0, 2**64 - 1, 3], np.uint64)}, "must not decrease"),
        ({"offsets": [0, 4]}, "offsets must end at the 3 rows of q, not at 4"),
        ({"offsets": [0, 2]}, "offsets must end at the 3 rows of q, not at 2"),
        ({"offsets": []}, r"no segments is \[0\]"),
        ({"offsets": [0, 1.5, 3]}, "one row of integers, not float64"),
        ({"offsets": [0, 2**70]}, "one row of integers"),
        ({"offsets": [[0], [1, 3]]}, "flat list of integers"),
        ({"offsets": None}, "offsets must be a NumPy or DLPack array, not NoneType"),
        ({"k": np.zeros((3, 2, 64))}, "k must have dtype float32, not float64"),
        ({"k": np.zeros((3, 2, 64), ">f4")}, "k must have dtype float32, not >f4"),
        ({"v": np.zeros((3, 128), np.float32)}, r"v must have shape \[3, 2, 64\], not \[3, 128\]"),
        ({"q": "text"}, "q must be a NumPy or DLPack array, not str"),
        ({"mask": 1}, "mask is unknown: the arguments here are q, k, v, offsets"),
        ({"out": np.zeros((4, 2, 64), np.float32)}, r"out must have shape \[3, 2, 64\]"),
        ({"out": np.broadcast_to(np.float32(0), (3, 2, 64))}, "out is read-only"),
    ],
)
def test_bad_arguments_are_named(attention, change, message):
    with pytest.raises(InputError, match=message):
        attention(**{**inputs(ATTENTION, [3]), **change})


def test_missing_and_positional_arguments_are_named(attention):
    with pytest.raises(InputError, match="v is missing"):
        attention(q=1, k=1, offsets=1)
    with pytest.raises(InputError, match=r"by name: q=\.\.\."):
        attention(1, 2, 3, 4)


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": 1.5}, {"threads": True}, {"device": "gpu:0"}])
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        load(bundle(ATTENTION), **options)


def test_grouped_matmul_wants_one_segment_a_group():
    op = operator("grouped_matmul", groups=4, in_features=600, out_features=50)
    with pytest.raises(InputError, match="offsets has 2 segments, but this operator takes 4"):
        load(bundle(op))(**{**inputs(op, [1, 1, 1, 1]), "offsets": [0, 2, 4]})


@pytest.mark.parametrize("offsets", [list, tuple, np.int32, np.uint8, lambda x: np.repeat(x, 2)[::2]])
def test_awkward_arrays_just_work(attention, offsets):
    arrays = inputs(ATTENTION, [9, 30])
    read_only = np.frombuffer(arrays["q"].tobytes(), np.float32).reshape(39, 2, 64)
    unaligned = np.frombuffer(b"x" + arrays["v"].tobytes(), np.float32, offset=1).reshape(39, 2, 64)
    given = {"q": read_only, "k": np.asfortranarray(arrays["k"]), "v": unaligned, "offsets": offsets([0, 9, 39])}
    np.testing.assert_array_equal(attention(**given), attention(**arrays))


def test_out_may_be_strided_or_be_an_input(attention):
    arrays = inputs(ATTENTION, [250])
    expected, strided = attention(**arrays), np.zeros((250, 2, 128), np.float32)[..., ::2]
    for out in (strided, arrays["v"]):
        assert attention(**arrays, out=out) is out
        np.testing.assert_array_equal(out, expected)


def test_any_dlpack_array_is_taken(attention):
    class Foreign:
        def __init__(self, values):
            self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__

        def __array_namespace__(self):
            return type("Namespace", (), {"from_dlpack": Foreign})

    arrays = inputs(ATTENTION, [4, 2])
    result = attention(**{name: Foreign(values) for name, values in arrays.items()})
    assert isinstance(result, Foreign)
    np.testing.assert_array_equal(np.from_dlpack(result), attention(**arrays))


def test_bind_takes_a_copy_and_leaves_the_first_kernel_alone(linear):
    arrays = inputs(LINEAR, [9, 30])
    weight, bias = arrays["weight"].copy(), arrays["bias"].copy()
    bound = linear.bind(weight=weight).bind(bias=bias)
    weight[...] = bias[...] = np.nan
    assert_matches(LINEAR, bound(x=arrays["x"], offsets=arrays["offsets"]), arrays)
    assert_matches(LINEAR, linear(**arrays), arrays)


def test_unbound_weights_are_read_anew_at_each_call(linear):
    arrays = inputs(LINEAR, [9])
    linear(**arrays)
    arrays["weight"] *= -2
    assert_matches(LINEAR, linear(**arrays), arrays)


def test_bad_binds_are_named(linear):
    arrays = inputs(LINEAR, [9])
    with pytest.raises(InputError, match=r"weight must have shape \[83, 70\], not \[70, 83\]"):
        linear.bind(weight=arrays["weight"].T)
    with pytest.raises(InputError, match="offsets is unknown"):
        linear.bind(offsets=[0])
    with pytest.raises(InputError, match="weight is already bound"):
        linear.bind(weight=arrays["weight"])(**arrays)


def test_one_kernel_serves_several_threads_at_once(attention):
    batches = [inputs(ATTENTION, [n * 37 % 200, 150, n], n) for n in range(8)]
    expected = [attention(**arrays) for arrays in batches]
    with ThreadPoolExecutor(8) as pool:
        for number, result in enumerate(pool.map(lambda n: attention(**batches[n % 8]), range(400))):
            np.testing.assert_array_equal(result, expected[number % 8])


def test_threads_start_again_after_a_fork_in_the_middle_of_a_call():
    kernel, arrays = load(bundle(ATTENTION), threads=2), inputs(ATTENTION, [200] * 4)
    expected, record = kernel(**arrays), kernel.record_lengths()

    def in_the_child():
        calls = record.calls
        np.testing.assert_array_equal(kernel(**arrays), expected)
        assert len(os.listdir("/proc/self/task")) == 2
        assert record.calls == calls + 1

    with repeating(lambda: kernel(**arrays)), repeating(lambda: record.calls and record.shapes()):
        for _ in range(10):
            assert_in_a_fork(in_the_child)


def test_a_child_that_closes_every_descriptor_loads_other_kernels(attention):
    built, arrays = bundle(LINEAR), inputs(LINEAR, [9])
    load(built, threads=2)(**inputs(LINEAR, [900]))  # and is unloaded, so its handler of forks must be gone

    def as_a_daemon():
        os.closerange(3, 1024)
        for kernel in [load(built) for _ in range(40)]:
            assert_matches(LINEAR, kernel(**arrays), arrays)
        assert_matches(ATTENTION, load(bundle(ATTENTION))(**inputs(ATTENTION, [5])), inputs(ATTENTION, [5]))

    assert_in_a_fork(as_a_daemon)


def test_more_threads_than_a_pool_has_room_for_run_on_a_full_pool():
    header = Path(linker.__file__).with_name("pool.h").read_text()
    assert f"#define MAX_THREADS {POOL_THREADS}\n" in header
    kernel, arrays = load(bundle(ATTENTION), threads=MAX_THREADS), inputs(ATTENTION, [64] * 400)
    assert kernel.threads == POOL_THREADS
    np.testing.assert_array_equal(kernel(**arrays), load(bundle(ATTENTION), threads=1)(**arrays))


def test_the_default_threads_keep_within_a_quota(monkeypatch):
    monkeypatch.setattr(cpu, "usable_cpus", lambda: 1)
    assert [load(bundle(ATTENTION), threads).threads for threads in (None, 2)] == [1, 2]


@pytest.mark.parametrize("calls", [10_000, pytest.param(1_000_000, marks=pytest.mark.full)])
def test_memory_stays_flat_over_many_calls(calls):
    kernel, batches = load(bundle(ATTENTION), threads=2), [inputs(ATTENTION, [n, 1, 0]) for n in range(4)]
    kernel.record_lengths()
    assert_flat_memory(lambda number: kernel(**batches[number % 4]), calls)


def test_the_typed_loaders_take_only_their_own_kind():
    assert ragtune.load_kernel(bundle(ATTENTION), threads=3).threads == 3
    with pytest.raises(ragtune.BundleError, match="use load_kernel"):
        ragtune.load_model(bundle(ATTENTION))


def test_idle_threads_sleep_and_end_with_their_kernel():
    process, built = psutil.Process(), bundle(ATTENTION)
    gc.collect()
    before, descriptors = {thread.id for thread in process.threads()}, process.num_fds()
    kernel = load(built, threads=3)
    kernel(**inputs(ATTENTION, [200] * 4))
    time.sleep(0.5)
    helpers = [thread for thread in process.threads() if thread.id not in before]
    assert len(helpers) == 2
    assert all(thread.user_time + thread.system_time < 0.1 for thread in helpers)
    del kernel
    time.sleep(0.1)
    assert {thread.id for thread in process.threads()} <= before
    assert process.num_fds() <= descriptors


def test_a_helper_that_meets_its_caller_keeps_the_cpus_that_it_was_given(until):
    process, built, arrays = psutil.Process(), bundle(ATTENTION), inputs(ATTENTION, [200] * 4)
    before, allowed = {thread.id for thread in process.threads()}, os.sched_getaffinity(0)
    kernel, one = load(built, threads=2), {min(allowed)}
    kernel(**arrays)
    [helper] = {thread.id for thread in process.threads()} - before
    os.sched_setaffinity(0, one)
    try:
        for given in (one, allowed) * 8:
            for cpus in (one, given):  # It is left waiting on its caller's CPU.
                os.sched_setaffinity(helper, cpus)
                for _ in range(5):
                    kernel(**arrays)
            until(lambda: psutil.Process(helper).status() == psutil.STATUS_SLEEPING)
            assert os.sched_getaffinity(helper) == given
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_call_leaves_the_floating_point_mode_as_it_was(attention):
    attention(**inputs(ATTENTION, [20]))
    assert (np.array([1e-38], np.float32) / 16).view(np.int32)[0] != 0


def test_every_error_is_a_ragtune_error():
    assert issubclass(InputError, ragtune.RagtuneError)
    with pytest.raises(ragtune.RagtuneError, match="a path or bytes, not int"):
        load(3)


def test_a_large_result_is_reused_only_once_nothing_refers_to_it(linear):
    arrays = inputs(LINEAR, [4000])
    view = np.from_dlpack(linear(**arrays)[10:20])
    kept, address = view.copy(), linear(**arrays).ctypes.data
    arrays["x"] *= 2
    assert [linear(**arrays).ctypes.data for _ in range(3)] == [address] * 3
    np.testing.assert_array_equal(view, kept)
