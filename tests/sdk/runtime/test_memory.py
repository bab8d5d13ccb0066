import re
from pathlib import Path

import numpy as np
import pytest
from cpus import bundle
from expressions import OTHERS

from ragtune import RagtuneError, load
from ragtune.runtime.memory import ReusedMemory, address_of, allocate

FLOAT32 = np.dtype(np.float32)


def test_an_address_is_numpys_own_for_any_kind_of_array():
    values = np.arange(12.0).reshape(3, 4)
    for each in (values, values[1:, 2], values[:0], np.frombuffer(b"12345678"), np.array(1), values.view(np.recarray)):
        assert address_of(each) == each.ctypes.data


@pytest.mark.parametrize("rows", [1, 100, 20_000])
def test_a_bound_table_is_a_copy_that_starts_on_a_cache_line(rows):
    table = np.arange(rows * 64, dtype=np.float32).reshape(64, rows).T
    kernel, last = load(bundle(OTHERS["neighbour sum"])).bind(x=table), table[-1].copy()
    table[...] = 0
    assert kernel.executable.constants["x"].ctypes.data % 64 == 0
    np.testing.assert_array_equal(kernel(col=[rows - 1], offsets=[0, 1])[0], last)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="this system has no huge pages")
def test_a_large_block_asks_for_huge_pages():
    block = allocate((1 << 20,), FLOAT32)
    mapping = re.search(
        rf"^0*{block.ctypes.data:x}-.*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    assert block.ctypes.data % (2 << 20) == 0
    assert "hg" in mapping[1].split()


@pytest.mark.parametrize("count", [2**58, 2**70])
def test_more_memory_than_there_is_is_refused(count):
    with pytest.raises(RagtuneError, match="more memory than there is"):
        allocate((count,), FLOAT32)


def test_a_block_is_used_again_only_once_no_view_of_it_is_left():
    memory = ReusedMemory()
    first, address = memory.take((10_000,), FLOAT32)
    view = first[5:]
    del first
    second, _ = memory.take((10_000,), FLOAT32)
    assert not np.shares_memory(view, second)
    del view
    assert memory.take((10_000,), FLOAT32)[1] == address
