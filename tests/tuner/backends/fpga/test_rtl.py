"""The RTL under Verilator, against the integer reference, with a memory that stalls at random."""

import random
from dataclasses import replace

import numpy as np
import pytest
from fpgas import CHAIN, FOLDING, SMALL, arguments, grouped, hardware_cache, kernel_of, linear  # noqa: F401

from ragtune.runtime.executors.fpga.arithmetic import Requantisation
from tuner.backends.fpga.backend import FpgaBackend
from tuner.backends.fpga.chains import chain_operator
from tuner.backends.fpga.parts import PARTS
from tuner.backends.fpga.space import hardware_knobs
from tuner.ops.builtin import ACTIVATIONS

LARGE = PARTS["xc7z020"].target


def noise_like(stage, bits, rng):
    """Any parameters that the fields can hold, with shifts such that some results saturate and some do not."""
    shape = stage.bias.shape
    multipliers, shifts = rng.integers(1, 1 << 16, (2, *shape)), rng.integers(12, 30, (2, *shape))
    bias = rng.integers(-(1 << 30), 1 << 30, shape) >> rng.integers(0, 30, shape)
    return Requantisation(
        stage.activation, bits, bias, multipliers[0], shifts[0], multipliers[1], shifts[1], stage.scales
    )


def check(operator, lengths, seed, stalls, target=SMALL, **knobs):
    rng, arrays, kernel = (
        np.random.default_rng(seed),
        arguments(operator, lengths, seed),
        kernel_of(operator, target, **knobs),
    )
    constants = {name: arrays[name] for name in kernel.manifest.signature.constants}
    network, weights = kernel.bind(**constants).executable.loaded
    problem, simulator = network.quantise(arrays["x"], arrays["offsets"].tolist()), kernel.executable.device.transport
    *hidden, last = problem.requantisations
    wild = replace(problem, requantisations=[*hidden, noise_like(last, 8 << seed % 2, rng)])
    simulator.stall(stalls, seed)
    try:
        for each in (wild, problem):
            simulator.written()
            results, cycles = kernel.executable.device.compute(kernel.executable.design, weights, each)
            np.testing.assert_array_equal(results, network.reference(each))
            size = len(results) * kernel.executable.design.layers[-1].padded_outputs * results.itemsize
            assert simulator.written() == (size, size)
    finally:
        simulator.stall(0)
    return cycles


def check_random_layers(seeds, target=SMALL, **hardware):
    for seed in seeds:
        rng = random.Random(seed)
        sizes = rng.choice([1, 8, 9, 40, 130, 700]), rng.choice([1, 7, 8, 33, 100])
        lengths = [rng.choice([0, 1, 2, 5, 17, 40]) for _ in range(4)]
        operator = linear(*sizes, bias=seed % 2 == 0, activation=rng.choice(list(ACTIVATIONS)))
        operator = grouped(*sizes, groups=4) if seed % 3 == 0 else operator
        space = FpgaBackend().space(operator, target, 1)
        schedule = space.fix(hardware_knobs(space.default) | hardware).sample(rng)
        check(operator, lengths, seed, rng.choice([0, 0.3, 0.9]), target, **schedule)


def test_one_array_is_exact_for_any_layer_and_tiling():
    check_random_layers(range(40))


def test_a_layer_that_fills_a_buffer_runs_from_one_slot():
    operator = linear(4096, 20)
    assert kernel_of(operator).executable.design.tiling.weight_slots == 1
    check(operator, [7], 0, 0.3)


@pytest.mark.parametrize("stalls", [0, 0.5, 0.97])
def test_the_dataflow_pipeline_is_exact(stalls):
    for seed, lengths in enumerate([[1], [2, 0, 1], [70]]):
        check(CHAIN, lengths, seed, stalls, **FOLDING)


def test_the_array_hides_loads_behind_arithmetic():
    operator, ideal = linear(128, 256), 96 * 128 * 256 / 32
    overlapped, in_turn = (
        check(operator, [96], 0, 0, tile_rows=8, outer="rows", overlap=each) for each in (True, False)
    )
    assert ideal < overlapped < 1.03 * ideal and in_turn > 1.25 * ideal


def test_packing_short_segments_saves_loads():
    packed, apart = (check(linear(64, 256), [1] * 32, 0, 0, outer="rows", pack=each) for each in (True, False))
    assert packed < apart / 1.5


def test_stages_work_at_once_and_stalls_cost_cycles():
    slowest_stage = 200 * 56 * 16 / 8
    assert (
        slowest_stage
        < check(CHAIN, [200], 0, 0, **FOLDING)
        < 1.05 * slowest_stage
        < check(CHAIN, [200], 0, 0.98, **FOLDING)
    )


@pytest.mark.full
@pytest.mark.parametrize(("depth", "columns", "lanes"), [(32, 1, 1), (16, 6, 2), (8, 12, 4)])
def test_other_arrays_are_exact(depth, columns, lanes):
    check_random_layers(range(12), LARGE, depth=depth, columns=columns, lanes=lanes)


@pytest.mark.full
def test_a_longer_chain_with_uneven_folding_is_exact():
    operator = chain_operator([5, 70, 9, 30], [False, True, True], ["silu", "none", "gelu_tanh"])
    folding = {"columns0": 4, "depth1": 32, "columns1": 1, "depth2": 16, "columns2": 6}
    for seed in range(3):
        check(operator, [40, 3], seed, 0.3 * seed, LARGE, **folding)
