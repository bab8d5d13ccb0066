import cpus
import numpy as np
import pytest

import ragtune
from ragtune.operators import Linear
from tuner.graph.weight_rounding import feedback_from, round_weight


def correlated(rng, rows, channels):
    mixing = np.random.default_rng(channels).standard_normal((channels // 8, channels))
    return (rng.standard_normal((rows, len(mixing))) @ mixing + rng.standard_normal((rows, channels))).astype("f4")


def weights(rng, channels):
    weight = rng.standard_t(4, (24, channels)).astype(np.float32)
    weight[0], weight[1], weight[2, 1:] = 0, -0.3, 0
    return weight


@pytest.mark.parametrize("grid", ["bytes", "short sums"])
def test_the_samples_halve_the_error_on_other_inputs(grid):
    rng = np.random.default_rng(0)
    weight, samples, others = weights(rng, 128), correlated(rng, 2000, 128), correlated(rng, 500, 128)

    def error(feedback):
        rounded = round_weight(weight, grid, feedback)
        return np.square(others @ (rounded.integers * rounded.scales[:, None] - weight).T).mean()

    assert error(feedback_from(samples, samples.std(0))) < error(None) / 2


@pytest.mark.parametrize(("channels", "depth_block"), [(77, 64), (600, 64), (600, 256)])
def test_a_kernel_multiplies_by_the_very_integers_under_any_schedule(channels, depth_block):
    rng, grid = np.random.default_rng(channels), cpus.BACKEND.weight_grid(cpus.HOST)
    samples = correlated(rng, 300, channels)
    rounded = round_weight(weights(rng, channels), grid, feedback_from(samples, samples.std(0)))
    restored = rounded.integers * rounded.scales[:, None]
    operator = Linear(kind="linear", in_features=channels, out_features=24, bias=False, precision="int8")
    knobs = {"depth_block": depth_block} if channels > 256 else {}
    kernel = ragtune.load(cpus.bundle(operator, **knobs))
    found = kernel(x=np.eye(channels, dtype=np.float32), weight=restored, offsets=[0, channels])
    np.testing.assert_allclose(found.T, restored, rtol=0, atol=1e-4 * np.abs(restored).max())


def test_rows_of_one_sign_get_all_of_int8s_steps():
    rng, grid = np.random.default_rng(0), cpus.BACKEND.weight_grid(cpus.HOST)
    rounded = round_weight(rng.standard_normal((24, 77), np.float32), grid)
    weight, x = rounded.integers * rounded.scales[:, None], rng.random((200, 77), np.float32)
    x *= np.resize(np.float32([1, -1]), 200)[:, None]
    kernel = ragtune.load(
        cpus.bundle(Linear(kind="linear", in_features=77, out_features=24, bias=False, precision="int8"))
    )
    error = kernel(x=x, weight=weight, offsets=[0, 200]) - x @ weight.T
    assert np.std(error / np.linalg.norm(weight, axis=1)) < 1.05 / 252 / np.sqrt(12)
