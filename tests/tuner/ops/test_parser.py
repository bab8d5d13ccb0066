import pytest
from cpus import bundle
from expressions import OTHERS, RandomExpression, expression

from ragtune import InputError, Workload
from ragtune.runtime.bundle import read_bundle
from tuner.ops import program_of
from tuner.ops.ir import show

DIMS = {"i": "offsets", "j": "other", "d": 8, "e": 4}
INPUTS = {"x": "id", "y": "jd", "w": "e"}
SHAPES = {"lengths": [3]}


def parse(*compute):
    return program_of(expression(DIMS, INPUTS, *compute))


@pytest.mark.parametrize(
    ("text", "at", "problem"),
    [
        ("out[i,d] = x[i,d] + z[i]", "z[i]", "z is not defined"),
        ("out[i] = x[i,d]", "d]", "the index d is neither on the left nor reduced over"),
        ("out[i,d] = x[i]", "x[i]", "x[i,d] takes 2 subscripts, not 1"),
        ("out[i,d] = 1 + y[i,d]", "i,d]", "i runs over offsets, but j over other"),
        ("out[i,d] = w[d]", "d]", "d has size 8, but e has size 4"),
        ("out[i] = w[4]", "4]", "4 is outside e"),
        ("out[i,d] = x[i / 2,d]", "i / 2,d]", "a subscript is made of indices"),
        ("out[i,d] = x[i,d] ** 2", "x[i,d] ** 2", "this is not a term"),
        ("out[i,d] = (x[i,d]", "(x[i,d]", "never closed"),
        ("out[i,d] = x[i,d] × 2", "? 2", "cannot appear"),
        ("out[i,d] = tan(x[i,d])", "tan(x[i,d])", "tan is not a function: the choices are exp"),
        ("out[i,d] = maximum(x[i,d])", "maximum(x[i,d])", "takes 2 arguments, not 1"),
        ("out[i] = sum(d, x[i,d], x[i,d] > 0)", "x[i,d] > 0)", "for values, use where"),
        ("out[i] = softmax(d, x[i,d])", "d, x[i,d])", "softmax keeps its index"),
        ("out[i] = sum(q, 1)", "q, 1)", "q is not a dimension"),
        ("out[i] = i // 0", "i // 0", "a positive whole number"),
        ("out[i] = i * i * i", "i * i * i", "could pass 64 bits"),
        ("out[i] = where(i, 1, 2)", "where(i, 1, 2)", "takes a comparison"),
        ("out[i,i] = 1", "out[i,i] = 1", "appears twice"),
        ("out[b,i] = 1", "out[b,i] = 1", "b can only be the first dimension"),
        ("x[i] = 1", "x[i] = 1", "already in use"),
        ("out[i] -= 1", "out[i] -= 1", "a statement looks like"),
        ("out[i] = __import__('os')", "'os')", "cannot appear"),
        ("out[i] = x.shape", "x.shape", "this is not a term"),
    ],
)
def test_an_error_points_at_its_place(text, at, problem):
    with pytest.raises(InputError) as caught:
        parse("t[i] = 1", text)
    message, excerpt, caret = str(caught.value).splitlines()
    assert message.startswith("compute[1], column")
    assert problem in message
    assert excerpt[caret.index("^") :] == at


@pytest.mark.parametrize(
    ("compute", "problem"),
    [
        (["out[i] = " + "exp(" * 40 + "1" + ")" * 40], "nest at most 32 deep"),
        (["out[i] = " + "(" * 900 + "1" + ")" * 900], "too many nested"),
        (["out[i] = " + "-" * 1900 + "1"], "nest at most 32 deep"),
        ([f"t{n}[i] = sum(d, x[i,d]) + max(d, x[i,d])" for n in range(17)], "32 reductions"),
        ([f"t{n}[i,d] = " + "+".join(["x[i,d]"] * 20) for n in range(32)], "2000 terms"),
        (["out[d] = sum(i, x[i,d])"], r"one slice for each segment, as in out\[b,d\]"),
    ],
)
def test_limits_and_layouts_are_enforced(compute, problem):
    with pytest.raises(InputError, match=problem):
        parse(*compute)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"dims": {"i": 3}}, "needs a ragged dimension"),
        ({"dims": {"i": "offsets", "b": 3}}, "cannot be called b"),
        ({"dims": {"i": "offsets", "d": 0}}, r"operator\.dims\.d: must be greater than or equal to 1"),
        ({"dims": {"i": "my offsets"}}, r"operator\.dims\.i: 'my offsets' is not a name"),
        ({"dims": {"i": "offsets", "n": {"typical": 9}}}, r"dims\.n: its size comes from the call"),
        ({"inputs": {"out": ["i"]}}, "cannot be called out"),
        ({"inputs": {"offsets": ["i"]}}, "names both offsets and an input"),
        ({"inputs": {"x": ["k"]}}, r"inputs\.x: k is not a dimension"),
        ({"inputs": {"x": "i"}}, "must be a list of dimensions"),
        ({"inputs": {"x": {"dims": ["i"], "index_into": "n"}}}, "index_into must be one of i"),
        ({"compute": ["y[i] = 1" + " " * 2000]}, "the limit is 2000"),
        ({"precision": "float16"}, "precision must be the dtype"),
    ],
)
def test_bad_declarations_are_named(change, problem):
    fields = {"kind": "expression", "dims": {"i": "offsets"}, "inputs": {"x": ["i"]}, "compute": ["y[i] = 1"]}
    with pytest.raises(InputError, match=problem):
        program_of(Workload.parse({"operator": fields | change, "shapes": SHAPES}).operator)


def test_key_order_changes_neither_the_hash_nor_the_program():
    fields = OTHERS["convolution"].canonical()
    turned = {**fields, **{key: dict(reversed(fields[key].items())) for key in ("dims", "inputs")}}
    first, second = (Workload.parse({"operator": each, "shapes": SHAPES}) for each in (fields, turned))
    assert first.hash == second.hash
    assert program_of(first.operator).inputs == program_of(second.operator).inputs


def test_names_never_reach_the_library():
    def library(x, i, out):
        op = expression({i: "offsets"}, {x: [i]}, f"{out}[{i}] = exp({x}[{i}])")
        return read_bundle(bundle(op)).binaries

    assert library("x", "i", "y") == library("system", "lambda", "ragtune_run")


def test_what_is_shown_parses_back():
    for seed in range(100):
        op = RandomExpression(seed).operator
        statements = program_of(op).statements
        compute = tuple(f"{s.target.name}[{','.join(s.target.dims)}] = {show(s.value)}" for s in statements)
        assert program_of(op.model_copy(update={"compute": compute})).statements == statements
