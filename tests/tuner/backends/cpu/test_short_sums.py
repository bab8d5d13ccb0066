"""int8 on x86 without VNNI, where four products are added in 16 bits."""

import functools
import itertools

import cpus
import numpy as np
import pytest
from cpus import BACKEND, HOST, TARGETS, bundle, check, operator, schedule_for
from expressions import expression
from graphs import encoder, model_bundle, offsets_of

from ragtune import load
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.target import INSTRUCTION_SETS, Target
from tuner.backends.cpu.build import compile_plan
from tuner.backends.cpu.tiling import plan_of
from tuner.graph.evaluate import evaluate

pytestmark = pytest.mark.skipif(HOST.isa not in ("avx2", "avx512"), reason="it needs AVX2")
AVX2 = Target(arch="x86_64", isa="avx2")
PLAIN = [AVX2, *(Target(arch="x86_64", isa="avx512") for target in TARGETS if target.isa == "avx512")]
DEPTH = 75  # an odd number of words, and the last one short
LINEAR = operator("linear", in_features=DEPTH, out_features=256, precision="int8")
TRANSPOSED = expression(
    {"i": "offsets", "k": DEPTH, "n": 256}, {"x": "ik", "weight": "kn"}, "out[i,n] = sum(k, x[i,k] * weight[k,n])"
).model_copy(update={"precision": "int8"})
SIGNS = np.resize(np.array(list(itertools.product([1, -1], repeat=8)), np.float32).T, (DEPTH, 256)).T
"""Every pattern of signs over eight steps, which is two 16-bit sums."""


def product(op, target, x, weight):
    weight = np.float32(weight if op is LINEAR else weight.T)
    return load(bundle(op, target))(x=np.float32(x), weight=weight, offsets=[0, len(x)])


@pytest.mark.parametrize("target", PLAIN, ids=lambda target: target.isa)
@pytest.mark.parametrize("op", [LINEAR, TRANSPOSED], ids=["along the depth", "along the columns"])
def test_no_sum_saturates_whatever_the_signs_and_wherever_the_large_weights_are(op, target):
    rng = np.random.default_rng(0)
    for first in (0, 32, 64, DEPTH - 8):
        for sizes in (1, SIGNS > 0, SIGNS < 0, rng.uniform(0.9, 1, SIGNS.shape)):
            weight = np.zeros_like(SIGNS)
            weight[:, first : first + 8] = (SIGNS * sizes)[:, first : first + 8]
            # Rows of one step each give the weights as they were rounded, and no sum of theirs could saturate.
            rounded = product(op, target, np.eye(DEPTH), weight)
            np.testing.assert_allclose(rounded.T, weight, atol=0.51 / 31)
            np.testing.assert_allclose(product(op, target, SIGNS, weight), SIGNS @ rounded, atol=1e-4)


@pytest.mark.parametrize("op", [LINEAR, TRANSPOSED], ids=["along the depth", "along the columns"])
def test_equal_weights_of_any_size_are_exact_and_a_nan_stays_in_its_column(op):
    weight = np.ones((256, DEPTH)) * np.resize([1, -3e38, 3e38, 1e-30, 0], (256, 1))
    weight[5, 70] = weight[6, 3] = np.nan
    x = np.full((3, DEPTH), 1e-3)
    np.testing.assert_allclose(product(op, AVX2, x, weight), x @ weight.T, rtol=1e-5)


@pytest.mark.parametrize("seed", [None, *(pytest.param(n, marks=pytest.mark.full) for n in range(6))])
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("linear", {"in_features": 2101, "out_features": 83, "bias": True}),
        ("attention", {"heads": 2, "head_dim": 38, "causal": True}),
        ("vgemm", {}),
    ],
    ids=["linear", "attention", "vgemm"],
)
def test_it_stays_within_the_bound_of_int8(kind, fields, seed):
    op = operator(kind, **fields, precision="int8")
    built = bundle(op, PLAIN[(seed or 0) % len(PLAIN)], seed, arithmetic="int8")
    check(op, built, [{name: np.roll([5, 0, 33, 202], at) for at, name in enumerate(op.offsets_arguments)}])


@pytest.mark.full
def test_a_calibrated_model_is_close_to_the_original(monkeypatch):
    monkeypatch.setattr(cpus, "bundle", functools.partial(bundle, target=AVX2))
    graph, ids = encoder(layers=1), np.random.default_rng(0).integers(50, size=(2, 60))
    samples, unseen = ({"input_ids": each, "token_type_ids": each % 2, "offsets": offsets_of([25, 35])} for each in ids)
    found = load(model_bundle(graph, "int8", calibration=samples))(**unseen, output="last_hidden_state")
    exact = evaluate(graph, unseen, unseen["offsets"])["last_hidden_state"]
    assert 1e-4 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 0.03


def test_its_bundle_needs_nothing_beyond_avx2():
    (library,) = read_bundle(bundle(LINEAR, AVX2)).manifest.libraries
    assert library.schedule["arithmetic"] == "int8"
    assert library.flags == INSTRUCTION_SETS["x86_64"]["avx2"]


@pytest.mark.parametrize("extensions", [(), ("avx_vnni",)])
def test_a_cpu_with_vnni_uses_that_instead(extensions):
    target = AVX2.model_copy(update={"extensions": extensions})
    assembly = compile_plan(plan_of(LINEAR, schedule_for(LINEAR, target), target)).inspect_source("asm")
    assert ("vpdpbusd" in assembly, "vpmaddubsw" in assembly) == (bool(extensions), not extensions)


def test_its_peak_loop_runs_and_counts_eight_products_a_lane():
    loop, multiply_adds = BACKEND.peak_loop(LINEAR, schedule_for(LINEAR, AVX2), AVX2, "int8")
    assert loop() == 0
    assert (
        multiply_adds
        == 8 * BACKEND.peak_loop(LINEAR, schedule_for(LINEAR, AVX2, arithmetic="float32"), AVX2, "float32")[1]
    )
