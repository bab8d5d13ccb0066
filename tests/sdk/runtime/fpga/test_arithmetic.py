import math

import numpy as np
import pytest

from ragtune.runtime.executors.fpga import arithmetic

EXACT = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * 0.5 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("activation", EXACT)
def test_each_channel_keeps_its_precision_beside_outliers(activation):
    rng, reach = np.random.default_rng(0), np.array([0.01, 1, 6, 300])
    sums, bias = rng.integers(-(10**6), 10**6, (2000, 4)), reach * 0.1
    expected = EXACT[activation](sums * reach / 1e6 + bias)
    largest = np.abs(expected).max(axis=0)
    stage = arithmetic.requantisation(reach / 1e6, bias, activation, arithmetic.scales_for(largest, 16), 16)
    assert (np.abs(stage.apply(sums) * stage.scales - expected).max(axis=0) / largest).max() < 4e-3
    assert (
        np.abs(
            arithmetic.activate(np.linspace(-20, 20, 999), activation) - EXACT[activation](np.linspace(-20, 20, 999))
        ).max()
        < 3e-3
    )


def test_results_round_halves_up_and_saturate():
    stage = arithmetic.requantisation(np.ones(1), None, "none", 2.0, 8)
    assert stage.apply(np.array([[-999], [-3], [-1], [1], [3], [999]])).ravel().tolist() == [-127, -1, 0, 1, 2, 127]


def test_a_bias_beyond_32_bits_survives():
    stage = arithmetic.requantisation(np.full(2, 1e-20), np.array([5.0, -5.0]), "none", 1e-3, 16)
    np.testing.assert_allclose(stage.apply(np.array([[1000, 1000]])) * stage.scales, [[5, -5]], rtol=1e-3)


def test_input_scales_fold_into_the_weights():
    rng = np.random.default_rng(0)
    weight, steps = rng.normal(size=(5, 9)), rng.uniform(0.5, 2, 9)
    weight[2] = 0
    whole, scales = arithmetic.round_weights(weight, steps)
    assert np.abs(whole).max(axis=1).tolist() == [127, 127, 0, 127, 127]
    assert (np.abs(whole * scales[:, None] - weight * steps) <= scales[:, None] / 2).all()
