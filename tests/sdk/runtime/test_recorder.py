import json
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cpus import bundle, inputs, operator

import ragtune
from ragtune.runtime.recorder import LengthRecord

LINEAR = operator("linear", in_features=8, out_features=8)
CROSS = operator("attention", heads=1, head_dim=8, cross=True)


def feed(record, **lengths):
    offsets = {name: array("q", [0, *np.cumsum(each).tolist()]) for name, each in lengths.items()}
    record.add(offsets, len(next(iter(lengths.values()))))


def test_a_kernel_s_record_is_a_length_file(tmp_path):
    kernel = ragtune.load(bundle(LINEAR), threads=1)
    kernel(**inputs(LINEAR, [99]))
    record = kernel.record_lengths()
    with pytest.raises(ragtune.InputError, match="call the kernel first"):
        record.save(tmp_path / "seen.json")
    arrays = inputs(LINEAR, [3, 0, 5])
    bound = kernel.bind(weight=arrays.pop("weight"))
    bound(**arrays)
    bound(**arrays)
    kernel(**inputs(LINEAR, [5]))
    kernel(**inputs(LINEAR, []))
    with pytest.raises(ragtune.InputError):
        bound(x=arrays["x"], offsets=[0, 77])

    shapes = ragtune.read_lengths(record.save(tmp_path / "seen.json"))
    assert shapes == {"batch_size": {"1": 1, "3": 2}, "histogram": {"0": 2, "3": 2, "5": 3}}
    assert ragtune.Workload(operator=LINEAR, shapes=shapes).batch_sizes() == {1: 1 / 3, 3: 2 / 3}
    assert (record.calls, bound.record_lengths()) == (3, record)
    record.clear()
    assert record.calls == 0


def test_threads_lose_no_count():
    rng, record = np.random.default_rng(0), LengthRecord(["offsets"], None)
    batches = [rng.integers(0, 300, rng.choice([1, 7, 64])) for _ in range(4000)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda batch: feed(record, offsets=batch), batches))
    assert record.shapes()["histogram"] == Counter(map(str, np.concatenate(batches).tolist()))
    assert record.shapes()["batch_size"] == Counter(str(len(batch)) for batch in batches)


def test_several_arguments_are_counted_as_pairs():
    record = LengthRecord(["offsets", "kv_offsets"], None)
    for _ in range(2):
        feed(record, offsets=[1, 2], kv_offsets=[900, 30])
    pairs = [{"offsets": 1, "kv_offsets": 900}, {"offsets": 2, "kv_offsets": 30}] * 2
    expected = ragtune.Workload(operator=CROSS, shapes={"batch_size": 2, "lengths": pairs})
    assert ragtune.Workload(operator=CROSS, shapes=record.shapes()) == expected


def test_groups_keep_a_fair_sample_of_whole_batches():
    record = LengthRecord(["offsets"], 3)
    for call in range(20_000):
        feed(record, offsets=[call, 0, 7])
    batches = np.array(record.shapes()["batches"])
    assert batches.shape == (1024, 3) and (batches[:, 1:] == [0, 7]).all()
    assert batches[:, 0].mean() == pytest.approx(10_000, rel=0.06)


def test_endless_variety_stays_small_and_valid():
    rng, record = np.random.default_rng(0), LengthRecord(["offsets", "kv_offsets"], None)
    batches = [rng.integers(0, 1 << 20, size) for size in range(1, 500)]
    for batch in [*batches, [1 << 24]]:
        feed(record, offsets=[1] * len(batch), kv_offsets=batch)
    shapes = json.loads(json.dumps(record.shapes()))
    assert len(shapes["histogram"]) < 5000 and len(shapes["batch_size"]) <= 10
    assert sum(shapes["histogram"].values()) == sum(map(len, batches)) + 1
    seen = ragtune.Workload(operator=CROSS, shapes=shapes).quantiles(1000)["kv_offsets"]
    assert seen.mean() == pytest.approx(np.concatenate(batches).mean(), rel=0.01)
