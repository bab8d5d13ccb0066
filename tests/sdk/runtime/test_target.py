"""A CPU quota and a memory limit, in files as the kernel writes them."""

import pytest
from machines import write

from ragtune.runtime import target
from ragtune.runtime.control_groups import within_memory_limit

V1 = "5:cpuset:/other\n4:cpu,cpuacct:{}\n1:name=systemd:/other\n0::/"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        pytest.param("", {}, 16, id="no cgroups"),
        pytest.param("0::/", {"cpu.max": "max 100000"}, 16, id="v2 without a quota"),
        pytest.param("0::/", {"cpu.max": "200000 100000"}, 2, id="v2 container"),
        pytest.param("0::/", {"cpu.max": "125000 50000"}, 3, id="a part of a CPU is one"),
        pytest.param("0::/", {"cpu.max": "1000 100000"}, 1, id="less than one CPU"),
        pytest.param("0::/", {"cpu.max": "6400000 100000"}, 16, id="more than the affinity"),
        pytest.param("0::/a.slice/b.service", {"a.slice/b.service/cpu.max": "300000 100000"}, 3, id="systemd"),
        pytest.param(
            "0::/pods/pod/app",
            {"pods/pod/cpu.max": "200000 100000", "pods/pod/app/cpu.max": "400000 100000", "pods/x/cpu.max": "1 1"},
            2,
            id="a parent's smaller quota",
        ),
        pytest.param(V1.format("/"), v1("cpu", -1), 16, id="v1 without a quota"),
        pytest.param(V1.format("/docker/1f"), v1("cpu", 400000), 4, id="v1 container"),
        pytest.param(V1.format("/docker/1f"), v1("cpu,cpuacct", 400000), 4, id="v1 without the link"),
        pytest.param(
            V1.format("/job"), v1("cpu,cpuacct/job", 500000) | v1("cpu,cpuacct/other", 1000), 5, id="v1 on a host"
        ),
        *(pytest.param("0::/", {"cpu.max": text}, 16, id=f"garbled {text}") for text in ("5", "5 0", "a b c")),
    ],
)
def test_a_quota_caps_the_cpus(tmp_path, monkeypatch, groups, files, cpus):
    monkeypatch.setattr(target, "allowed_cpus", lambda: set(range(16)))
    write(tmp_path, "proc/self/cgroup", groups)
    for name, text in files.items():
        write(tmp_path, f"sys/fs/cgroup/{name}", text)
    assert target.usable_cpus(tmp_path) == cpus


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        pytest.param("0::/", {"memory.max": "max"}, 1000, id="no limit"),
        pytest.param("0::/", {"memory.max": 300}, 300, id="v2 container"),
        pytest.param("0::/a.slice/b.service", {"a.slice/b.service/memory.max": 200}, 200, id="systemd"),
        pytest.param("0::/b.service", {"b.service/memory.max": 500, "b.service/memory.high": 400}, 400, id="throttled"),
        pytest.param("0::/job/step", {"job/memory.max": 100, "job/step/memory.max": "max"}, 100, id="a parent's"),
        pytest.param("0::/a", {"b/memory.max": 100}, 1000, id="another's"),
        pytest.param("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 600}, 600, id="v1 container"),
        pytest.param("4:memory:/job\n1:cpu:/", {"memory/job/memory.limit_in_bytes": 700}, 700, id="v1 on a host"),
    ],
)
def test_a_limit_caps_the_memory(tmp_path, groups, files, limit):
    write(tmp_path, "proc/self/cgroup", groups)
    for name, text in files.items():
        write(tmp_path, f"sys/fs/cgroup/{name}", text)
    assert within_memory_limit(1000, tmp_path) == limit
