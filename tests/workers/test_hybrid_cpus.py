import contextlib
import functools
import os
import platform

import pytest
from machines import hybrid_machine, write

from measure import cores
from ragtune import InputError
from ragtune.runtime import target
from workers import host
from workers.devices import cpu

PERFORMANCE, EFFICIENCY = set(range(12)), set(range(12, 16))


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: PERFORMANCE | EFFICIENCY)
    return hybrid_machine(tmp_path)


def test_a_board_uses_the_performance_cores(root):
    assert host.default_cores(root) == PERFORMANCE
    assert host.parse_core_sets(["big", "little"], root) == [PERFORMANCE, EFFICIENCY]
    assert cpu.describe(PERFORMANCE, root).endswith("m151: 12 × P-core (big), with avx_vnni; not used: 4 × E-core")
    with pytest.raises(InputError, match="10-13 mixes P-core and E-core"):
        host.parse_core_sets(["10-13"], root)


def test_each_kind_of_core_is_a_class_with_its_own_caches(root):
    big, little = target.host_target(root), target.host_target(root, EFFICIENCY)
    assert (big.device_class, big.l2_bytes >> 10) == ("12th-gen-intel-core-i5-12600k-f6-m151-avx2", 1280)
    assert (little.device_class, little.l2_bytes >> 10) == ("12th-gen-intel-core-i5-12600k-f6-m151-e-core-avx2", 2048)


def test_with_its_efficiency_cores_switched_off_it_has_one_kind(root):
    write(root, "sys/devices/cpu_atom/cpus", "")
    assert host.default_cores(root) is None


def test_timing_never_moves_to_an_efficiency_core_because_the_others_are_busy(root, monkeypatch):
    for name in ("host_clusters", "fastest_cluster"):
        monkeypatch.setattr(cores, name, functools.partial(getattr(target, name), root=root))
    monkeypatch.setattr(cores, "_core_of", lambda number: number // 2 * 2 if number in PERFORMANCE else number)
    monkeypatch.setattr(cores, "_pinned", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(cores, "LOCK_FOLDER", root)
    monkeypatch.setattr(cores, "PATIENCE_SECONDS", 0.05)
    with cores.reserve(12) as first, cores.reserve(2) as second:
        assert set(first) == PERFORMANCE and set(second) <= PERFORMANCE
    with cores.reserve(16) as every:
        assert set(every) == PERFORMANCE | EFFICIENCY
