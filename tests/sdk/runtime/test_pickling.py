"""Pickling and copying kernels and models."""

import copy
import multiprocessing
import os
import pickle
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import cpus
import fpgas
import gpus
import numpy as np
import pytest
from fpgas import hardware_cache  # noqa: F401
from graphs import model_bundle

import ragtune
from ragtune.runtime.bundle import merge_bundles
from ragtune.runtime.executors import cpu
from ragtune.runtime.executors.cpu import convention
from tuner.graph.builder import Builder
from tuner.graph.ir import TOKENS, TensorType

LINEAR = cpus.operator("linear", in_features=20, out_features=13, bias=True)
BAG = cpus.operator("embedding_bag", features=8, rows=11)
BATCH = {"ids": np.array([5, 0, 9999]), "offsets": [0, 1, 3]}


def unpickled(value, protocol=None):
    return pickle.loads(pickle.dumps(value, protocol))


COPIES = [unpickled, lambda value: unpickled(value, 5), copy.copy, copy.deepcopy]


def split(arrays, names):
    return {name: arrays[name] for name in names}, {name: arrays[name] for name in arrays.keys() - set(names)}


def assert_copies_agree(kernel, arrays, bindings):
    for names in bindings:
        constants, rest = split(arrays, names)
        bound = kernel.bind(**constants)
        for duplicate in COPIES:
            twin = duplicate(duplicate(bound))
            np.testing.assert_array_equal(twin(**rest), bound(**rest))
            assert repr(twin) == repr(bound)


def test_a_kernel_is_copied_with_whatever_is_bound():
    kernel, arrays = ragtune.load(cpus.bundle(LINEAR), threads=3), cpus.inputs(LINEAR, [3, 0, 4])
    assert_copies_agree(kernel, arrays, [(), ["weight"], ["bias"], ["weight", "bias"], ["x"]])
    half = unpickled(kernel.bind(weight=arrays["weight"]))
    with pytest.raises(ragtune.InputError, match="weight is already bound"):
        half(**arrays)
    cpus.assert_matches(LINEAR, half.bind(bias=arrays["bias"])(x=arrays["x"], offsets=arrays["offsets"]), arrays)


@pytest.mark.full
@pytest.mark.parametrize(
    "fields", [{"dtype": "bfloat16"}, {"precision": "int8"}, {"weights": "int4", "group_size": 32}], ids=str
)
def test_narrow_weights_survive_in_their_packed_form(fields):
    operator = cpus.operator("linear", in_features=64, out_features=13, **fields)
    kernel = ragtune.load(cpus.bundle(operator))
    assert_copies_agree(kernel, cpus.inputs(operator, [3, 4]), [["weight"], kernel.manifest.signature.constants])


@pytest.mark.full
def test_a_kernel_on_a_gpu_is_copied_with_what_is_bound_there():
    kernel, arrays = gpus.kernel(LINEAR, "opencl"), cpus.inputs(LINEAR, [3, 4])
    assert_copies_agree(kernel, arrays, [(), ["weight", "bias"]])
    viewing = kernel.bind_view(bias=gpus.sent(kernel, arrays["bias"]))
    cpus.assert_matches(LINEAR, unpickled(viewing)(**split(arrays, ["bias"])[1]), arrays)


@pytest.mark.full
def test_a_kernel_on_an_fpga_keeps_its_scales_and_weights():
    operator = fpgas.linear(20, 6, bias=True)
    kernel = fpgas.kernel_of(operator).with_scales([0.01])
    assert_copies_agree(kernel, fpgas.arguments(operator, [2, 1]), [["weight"], ["weight", "bias"]])


@pytest.mark.parametrize("duplicate", [unpickled, copy.deepcopy])
def test_a_copy_views_the_copy_of_its_array(duplicate):
    constants, rest = split(cpus.inputs(BAG, [3, 2]), ["table"])
    kernel = ragtune.load(cpus.bundle(BAG)).bind_view(**constants)
    before = kernel(**rest).copy()
    table, twin = duplicate((constants["table"], kernel))
    constants["table"][...] = 0
    np.testing.assert_array_equal(twin(**rest), before)
    table *= 2
    np.testing.assert_array_equal(twin(**rest), 2 * before)
    assert not kernel(**rest).any()


@pytest.mark.filterwarnings("ignore:this CPU lacks")
def test_on_a_lesser_cpu_only_packed_weights_are_refused(monkeypatch):
    baseline = cpu.EXECUTOR.baseline(cpus.HOST)
    both = merge_bundles([(cpus.bundle(LINEAR), {}), (cpus.bundle(LINEAR, baseline), {})])
    kernel, arrays = ragtune.load(both), cpus.inputs(LINEAR, [3])
    flags = frozenset(kernel.manifest.libraries[1].flags)
    if flags.issuperset(kernel.library.flags):
        pytest.skip("this CPU has only the baseline's instructions")
    plain, packed = pickle.dumps(kernel), pickle.dumps(kernel.bind(weight=arrays["weight"]))
    monkeypatch.setattr(cpu, "host_flags", lambda: flags)
    cpus.assert_matches(LINEAR, pickle.loads(plain)(**arrays), arrays)
    with pytest.raises(ragtune.BundleError, match="pickle it unbound"):
        pickle.loads(packed)


def test_packed_weights_hold_nothing_of_the_memory_that_they_were_packed_in(monkeypatch):
    operator = cpus.operator("grouped_matmul", groups=3, in_features=9, out_features=5, precision="int8")
    kernel, weight, packed = ragtune.load(cpus.bundle(operator)), cpus.inputs(operator, [1, 2, 3])["weight"], []
    for stray in (0, 255):
        monkeypatch.setattr(convention, "allocate", lambda shape, dtype, stray=stray: np.full(shape, stray, dtype))
        packed.append(kernel.bind(weight=weight).snapshot().packed)
    np.testing.assert_array_equal(*packed)


def lookup_bundle(seed, build=cpus.bundle):
    """Of over a megabyte, which is too much to keep in memory."""
    builder, table = Builder(), np.random.default_rng(seed).standard_normal((10000, 32))
    rows = builder.add("gather", builder.constant(table), builder.input("ids", TensorType((TOKENS,), "int64")))
    return model_bundle(builder.finish({"y": builder.add("tanh", rows)}), build=build)


@pytest.fixture(scope="module")
def bundles():
    return lookup_bundle(0), lookup_bundle(1)


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_model_is_copied_whatever_has_become_of_its_file(duplicate, bundles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_bytes(bundles[0])
    model = ragtune.load("a", threads=3)
    expected = model(**BATCH)
    (tmp_path / "b").write_bytes(bundles[1])
    os.replace("b", "a")
    np.testing.assert_array_equal(duplicate(model)(**BATCH), expected)
    os.remove("a")
    monkeypatch.chdir("/")
    twin = duplicate(duplicate(model))
    np.testing.assert_array_equal(twin(**BATCH), expected)
    assert twin.threads == 3


@pytest.mark.parametrize("kept", [slice(None), slice(100)])
def test_a_model_whose_file_was_overwritten_in_place_refuses_to_be_pickled(kept, bundles, tmp_path):
    (tmp_path / "a").write_bytes(bundles[0])
    model = ragtune.load(tmp_path / "a")
    (tmp_path / "a").write_bytes(bundles[1][kept].ljust(len(bundles[0][kept])))
    with pytest.raises(ragtune.BundleError, match="overwritten since"):
        pickle.dumps(model)


def test_a_model_lets_go_of_the_bytes_that_it_was_loaded_from(bundles, monkeypatch):
    content = bytes(bytearray(bundles[0]))
    before = sys.getrefcount(content)
    model = ragtune.load(content)
    assert sys.getrefcount(content) == before
    assert model.read_bundle() == content
    monkeypatch.setattr(tempfile, "tempdir", "/nowhere")
    np.testing.assert_array_equal(unpickled(ragtune.load(content))(**BATCH), model(**BATCH))


@pytest.mark.full
def test_a_model_stays_on_its_gpu():
    model = ragtune.load(lookup_bundle(0, lambda operator: gpus.bundle(operator, "opencl")), device="opencl")
    np.testing.assert_array_equal(unpickled(model)(**BATCH), model(**BATCH))


def test_a_deep_copy_counts_no_lengths_into_its_original(bundles):
    kernel, arrays = ragtune.load(cpus.bundle(LINEAR)), cpus.inputs(LINEAR, [3])
    for original, batch in ((kernel, arrays), (ragtune.load(bundles[0]), BATCH)):
        record = original.record_lengths()
        copy.deepcopy(original)(**batch)
        assert record.calls == 0
        copy.copy(original)(**batch)
        assert record.calls == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_kernels_and_models_work_in_a_pool_of_processes(method, bundles):
    constants, rest = split(cpus.inputs(LINEAR, [300, 200]), ["weight", "bias"])
    kernel, model = ragtune.load(cpus.bundle(LINEAR), threads=2).bind(**constants), ragtune.load(bundles[0])
    expected = kernel(**rest), model(**BATCH)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        np.testing.assert_equal((pool.submit(kernel, **rest).result(), pool.submit(model, **BATCH).result()), expected)
