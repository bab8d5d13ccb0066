import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fpgas import CHAIN, FOLDING, arguments, build, error_of, grouped, hardware_cache, kernel_of, linear  # noqa: F401

import ragtune
from ragtune.errors import BundleError, InputError
from ragtune.runtime.executors.fpga.arithmetic import scales_for
from ragtune.runtime.executors.fpga.simulator import MEMORY_BYTES

LAYER = linear(70, 45, bias=True, activation="gelu")


def bound(kernel, arrays):
    constants = kernel.manifest.signature.constants
    rest = {name: values for name, values in arrays.items() if name not in constants}
    return kernel.bind(**{name: arrays[name] for name in constants}), rest


@pytest.mark.parametrize(
    ("operator", "knobs"),
    [(LAYER, {}), (grouped(33, 9, groups=4), {}), (CHAIN, FOLDING)],
    ids=["linear", "grouped", "chain"],
)
def test_a_bundle_loads_and_agrees_with_float64(operator, knobs):
    kernel, arrays = ragtune.load(build(operator, **knobs)), arguments(operator, [150, 0, 1, 37])
    result = kernel(**arrays)
    assert result.dtype == np.float32 and error_of(operator, arrays, result) < 0.03
    assert "simulated" in repr(kernel) and kernel.cycles > 0
    ready, rest = bound(kernel, arrays)
    out = np.empty_like(result)
    assert ready(**rest, out=out) is out and np.array_equal(out, result)
    assert ready(x=arrays["x"][:0], offsets=[0] * 5).shape == (0, result.shape[1])


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-4, 1e30])
def test_inputs_of_any_magnitude_keep_the_bias(size):
    arrays = arguments(LAYER, [9])
    arrays["x"] *= np.float32(size)
    assert error_of(LAYER, arrays, kernel_of(LAYER)(**arrays)) < 0.03


def test_a_nan_stays_in_its_own_row():
    arrays = arguments(LAYER, [4, 3])
    arrays["x"][1, 5], arrays["x"][5, 0] = np.nan, np.inf
    assert np.isnan(kernel_of(LAYER)(**arrays)).mean(axis=1).tolist() == [0, 1, 0, 0, 0, 1, 0]


def test_calibrated_scales_rescue_outlier_channels_and_free_a_row_from_its_batch():
    arrays = arguments(LAYER, [40])
    arrays["x"][:, 3] *= 200
    arrays["weight"][:, 3] /= 200
    kernel, steps = kernel_of(LAYER), scales_for(np.abs(arrays["x"]).max(axis=0))
    assert error_of(LAYER, arrays, kernel(**arrays)) > 0.1
    for bits in (8, 16):
        ready, rest = bound(kernel.with_scales([steps], scales_for(6.0, bits), bits), arrays)
        result = ready(**rest)
        assert error_of(LAYER, arrays, result) < 0.02
        assert np.array_equal(ready(x=arrays["x"][:3], offsets=[0, 3]), result[:3])


def test_a_chain_takes_scales_for_each_layer():
    arrays = arguments(CHAIN, [30])
    kernel = kernel_of(CHAIN, **FOLDING).with_scales([scales_for(4.0), np.linspace(5, 8, 50) / 127])
    assert error_of(CHAIN, arrays, kernel(**arrays)) < 0.03


@pytest.mark.parametrize(("operator", "knobs"), [(LAYER, {}), (CHAIN, FOLDING)], ids=["array", "dataflow"])
def test_kernels_of_one_design_share_a_device_between_threads(operator, knobs):
    pairs = [bound(kernel_of(operator, **knobs), arguments(operator, [20], seed)) for seed in range(3)]
    assert len({id(kernel.executable.device) for kernel, _ in pairs}) == 1
    alone = [kernel(**rest) for kernel, rest in pairs]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda pair: pair[0](**pair[1]), pairs * 5))
    assert all(np.array_equal(*both) for both in zip(together, alone * 5, strict=True))


def test_a_chain_keeps_its_weights_on_chip_between_calls():
    kernel, rest = bound(kernel_of(CHAIN, **FOLDING), arguments(CHAIN, [2]))
    first, cold = kernel(**rest), kernel.cycles
    assert np.array_equal(kernel(**rest), first) and kernel.cycles < cold - 500


def test_device_memory_is_returned_and_has_a_limit():
    device = kernel_of(LAYER).executable.device
    gc.collect()
    block = device.allocate(MEMORY_BYTES * 3 // 4)
    with pytest.raises(InputError, match="bytes of the FPGA's memory"):
        device.allocate(MEMORY_BYTES // 2)
    del block
    assert len(device.allocate(MEMORY_BYTES // 2).words) == MEMORY_BYTES // 16


def test_bad_calls_are_refused():
    kernel, arrays = kernel_of(LAYER), arguments(LAYER, [4])
    for attempt, message in [
        (lambda: kernel(**arrays | {"offsets": [0, 3]}), "must end at the 4 rows"),
        (lambda: kernel(**arrays | {"x": arrays["x"].astype(np.int8)}), "dtype float32"),
        (lambda: kernel.bind(weight=arrays["weight"].T), r"shape \[45, 70\]"),
        (lambda: kernel(**arrays | {"bias": arrays["bias"] * np.nan}), "bias holds a NaN"),
        (lambda: kernel.with_scales([np.ones(3)]), "one number, or 70"),
        (lambda: kernel.with_scales([0.0]), "positive"),
        (lambda: kernel.with_scales([1.0, 1.0]), "each layer"),
        (lambda: kernel.with_scales([1.0], bits=8), "give outputs"),
        (lambda: bound(kernel, arrays)[0].with_scales([1.0]), "before the weights"),
        (lambda: ragtune.load(build(LAYER), device="fpga:../mem"), "UIO device"),
        (lambda: ragtune.load(build(LAYER), threads=2), "threads is for the CPU"),
    ]:
        with pytest.raises(InputError, match=message):
            attempt()
    with pytest.raises(BundleError, match="FPGA design cannot be read"):
        type(kernel.executable.image).from_bytes(b"PK")
