"""How a CUDA kernel uses streams and modules, as a stand-in for CuPy sees it."""

from types import SimpleNamespace

import numpy as np
import pytest
from cpus import assert_matches, inputs
from expressions import OTHERS
from gpus import behind_cupy, cupy, cupy_bundle, every_operator, image_of, kernel_with_arrays, sent

from ragtune import InputError, load

OPERATORS = every_operator()
SOFTMAX, GROUPED, GATHER = OPERATORS["segment_softmax"], OPERATORS["grouped_matmul"], OTHERS["neighbour sum"]


def all_sent(loaded, arrays):
    return {name: sent(loaded, values) for name, values in arrays.items()}


@pytest.mark.parametrize(
    ("stream", "address"),
    [
        (None, 0),
        (4096, 4096),
        (SimpleNamespace(cuda_stream=8192), 8192),
        (SimpleNamespace(__cuda_stream__=lambda: (0, 64)), 64),
    ],
)
def test_a_cuda_call_stays_on_the_callers_stream_and_neither_copies_nor_waits(stream, address):
    loaded, log = kernel_with_arrays(GROUPED, "cuda"), cupy().log
    there = all_sent(loaded, inputs(GROUPED, [7, 0, 5]))
    log.clear()
    loaded(**there, stream=stream)
    waits = {("wait for 0", address)} if address else set()
    assert set(log) == {("export", address or 1), ("allocate", address), ("launch", address), *waits}


def test_another_stream_waits_for_the_one_that_is_writing_cupy_inputs():
    loaded = kernel_with_arrays(GROUPED, "cuda")
    with cupy().cuda.Stream() as writing:
        there = all_sent(loaded, inputs(GROUPED, [7, 0, 5]))
        cupy().log.clear()
        loaded(**there, stream=4096)
    assert cupy().log.index((f"wait for {writing.ptr}", 4096)) < cupy().log.index(("launch", 4096))


def test_the_caller_may_change_host_inputs_once_a_cuda_call_has_returned():
    loaded, arrays = kernel_with_arrays(GROUPED, "cuda"), inputs(GROUPED, [7, 0, 5])
    loaded(**arrays | {"weight": sent(loaded, arrays["weight"])})
    read_later = cupy().uploads
    assert any(each.tobytes() == arrays["x"].tobytes() for each in read_later)
    assert not any(np.shares_memory(each, arrays["x"]) for each in read_later)


def test_a_cuda_module_is_unloaded_with_its_kernel():
    before = set(cupy().loaded)
    loaded = load(cupy_bundle(GROUPED), device=behind_cupy())
    assert len(set(cupy().loaded) - before) == 1
    del loaded
    assert set(cupy().loaded) == before


def test_a_call_is_not_captured_in_a_callers_cuda_graph():
    loaded, stream = kernel_with_arrays(GROUPED, "cuda"), cupy().cuda.Stream()
    there = all_sent(loaded, inputs(GROUPED, [7, 0, 5]))
    stream.begin_capture()
    with pytest.raises(InputError, match="cannot be captured in a CUDA graph"):
        loaded(**there, stream=stream)


def test_cuda_takes_bfloat16_and_refuses_a_misaligned_array():
    op = every_operator(dtype="bfloat16")["linear"]
    loaded, arrays = kernel_with_arrays(op, "cuda"), inputs(op, [5])
    there = all_sent(loaded, arrays)
    assert_matches(op, loaded(**there).get(), arrays)
    with pytest.raises(InputError, match="bias must start at a multiple of 16 bytes"):
        loaded(**there | {"bias": sent(loaded, np.resize(arrays["bias"], 89))[1:]})


def test_the_driver_gets_the_ptx_if_it_refuses_the_machine_code(monkeypatch):
    made, arrays = cupy_bundle(GROUPED), inputs(GROUPED, [7, 0, 5])
    (compiled,), before = image_of(made).compiled.values(), set(cupy().loaded)
    monkeypatch.setattr(cupy(), "refused", [compiled.cubin])
    loaded = load(made, device="cuda")
    assert [module.code for module in set(cupy().loaded) - before] == [compiled.ptx.encode()]
    assert_matches(GROUPED, loaded(**arrays), arrays)
