import numpy as np
import pytest
import scipy.special
from cpus import BACKEND, HOST, TARGETS, bundle, check, inputs, operator
from expressions import expression

from ragtune import load
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.target import Target
from tuner.ops import program_of
from tuner.ops.reference import reference_rows
from tuner.ops.rounding import leeway

SHAPES = {
    "linear": {"in_features": 1101, "out_features": 83, "bias": True, "activation": "gelu"},
    "grouped_matmul": {"groups": 4, "in_features": 128, "out_features": 64},
    "attention": {"heads": 2, "head_dim": 38, "causal": True},
}
TYPES = [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"precision": "bfloat16"}, {"precision": "int8"}]
BATCHES = [[0, 1, 0, 1], [5, 0, 33, 202]]


def name(value):
    return "=".join(*value.items()) if isinstance(value, dict) else getattr(value, "isa", None)


@pytest.mark.parametrize("types", TYPES, ids=name)
@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("target", [HOST, HOST.baseline()], ids=name)
def test_lower_precisions_stay_within_their_bounds(kind, types, target):
    op = operator(kind, **SHAPES[kind], **types)
    check(op, bundle(op, target), BATCHES)


@pytest.mark.parametrize("seed", [*range(7), *(pytest.param(n, marks=pytest.mark.full) for n in range(7, 48))])
def test_any_schedule_is_right_in_any_precision(seed):
    rng = np.random.default_rng(seed)
    others = {"vgemm": {}, "layer_norm": {"features": 50}, "trmm": {}, "attention": {"heads": 1, "head_dim": 64}}
    kind, fields = [*SHAPES.items(), *others.items()][seed % 7]
    op = operator(
        kind,
        **fields,
        dtype=str(rng.choice(["float32", "bfloat16", "float16"])),
        precision=str(rng.choice(["bfloat16", "int8"])),
    )
    target = TARGETS[int(seed % 5 == 4) % len(TARGETS)]
    cheapest = BACKEND.space(op, target, 2).default.get("arithmetic")
    built = bundle(op, target, seed, **({"arithmetic": cheapest} if cheapest else {}))
    batch = {each: rng.integers(1, 150, op.segments or 4) for each in op.offsets_arguments}
    check(op, built, [batch])


@pytest.mark.parametrize("types", TYPES, ids=name)
@pytest.mark.parametrize("where", "qkv")
def test_nan_stays_out_of_earlier_rows_in_every_precision(types, where):
    op = operator("attention", **SHAPES["attention"], **types)
    kernel, arrays = load(bundle(op, HOST)), inputs(op, [7, 120])
    clean = kernel(**arrays).astype(np.float32)
    for row in (8, 9, 22, 103):
        poisoned = {**arrays, where: arrays[where].copy()}
        poisoned[where][row] = np.nan
        result = kernel(**poisoned).astype(np.float32)
        assert np.isnan(result[row]).all()
        np.testing.assert_array_equal(result[:row], clean[:row])


def test_int8_scales_each_row_alone():
    op = operator("linear", in_features=64, out_features=32, precision="int8")
    arrays = inputs(op, [4])
    arrays["x"] *= np.array([[1e-12], [1], [0], [1e12]], np.float32)
    result, exact = load(bundle(op))(**arrays), arrays["x"] @ arrays["weight"].T
    assert (np.abs(result - exact).max(axis=1) <= 0.03 * np.abs(exact).max(axis=1)).all()


@pytest.mark.parametrize(
    ("precision", "flag", "without"), [("bfloat16", "avx512_bf16", None), ("int8", "avx512_vnni", "int8")]
)
def test_dot_instructions_are_used_only_where_the_cpu_has_them_and_are_then_required(precision, flag, without):
    op = operator("linear", in_features=64, out_features=32, precision=precision)
    plain = Target(arch="x86_64", isa="avx512")
    assert BACKEND.space(op, plain, 1).default.get("arithmetic") == without
    capable = plain.model_copy(update={"extensions": (flag,)})
    assert BACKEND.space(op, capable, 1).default["arithmetic"] == precision
    if HOST.arch == "x86_64":
        assert flag in read_bundle(bundle(op, capable)).manifest.libraries[0].flags
        assert flag not in read_bundle(bundle(op, plain)).manifest.libraries[0].flags


@pytest.mark.parametrize("target", TARGETS, ids=name)
def test_int8_is_right_on_each_instruction_set(target):
    op = operator("linear", **SHAPES["linear"], precision="int8")
    check(op, bundle(op, target), BATCHES)


@pytest.mark.parametrize("target", TARGETS, ids=name)
def test_only_gelu_of_a_product_in_int8_is_rough(target):
    product = "sum(k, x[i,k] * w[n,k])"
    terms = {"after": f"gelu({product} + b[n])", "beside": f"{product} + gelu(b[n])", "tail": f"erf({product} + b[n])"}
    compute = (f"{each}[i,n] = {term}" for each, term in terms.items())
    dims, arguments = {"i": "offsets", "k": 16, "n": 4001}, {"x": "ik", "w": "nk", "b": "n"}
    op = expression(dims, arguments, *compute, precision="int8", outputs=list(terms))
    b = np.concatenate([np.linspace(-8, 8, 3995), [-3e38, -1e10, 1e10, 3e38, np.inf, np.nan]]).astype(np.float32)
    x, w = np.zeros((1, 16), np.float32), np.ones((4001, 16), np.float32)
    (after,), (beside,), (tail,) = load(bundle(op, target))(x=x, w=w, b=b, offsets=[0, 1])
    exact = b * scipy.special.ndtr(b.astype(np.float64))
    assert (np.abs(after[:-2] - exact[:-2]) <= 7e-5 * np.abs(b[:-2])).all()
    np.testing.assert_array_equal(after[~(np.abs(b) < 6)], np.maximum(b, 0)[~(np.abs(b) < 6)])
    assert (np.abs(after[:-6] - exact[:-6]).max() > 1e-5) == ("int8" in BACKEND.precisions(target))
    np.testing.assert_allclose(beside, exact, rtol=1e-6, atol=2e-6)
    np.testing.assert_allclose(tail, scipy.special.erf(b.astype(np.float64)), rtol=1e-6)


def test_a_trial_on_hard_inputs_allows_for_a_rough_gelu():
    compute = "out[i,n] = gelu(1e-6 * sum(k, x[i,k] * w[n,k]) - 3.9)"
    op = expression({"i": "offsets", "k": 16, "n": 32}, {"x": "ik", "w": "nk"}, compute, precision="int8")
    program, arrays = program_of(op), inputs(op, [9])
    exact = reference_rows(program, arrays, 1e9)
    error = np.abs(load(bundle(op))(**arrays).ravel() - exact.values.ravel()).max()
    assert error <= leeway(program, arrays, exact, 1e9) < 0.01
