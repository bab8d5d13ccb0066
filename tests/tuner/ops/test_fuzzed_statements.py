"""Whatever a statement says, it is parsed, or refused with its place."""

import json
import re
from pathlib import Path

import pytest
from cpus import BACKEND, HOST
from expressions import RandomExpression, expression
from fuzzing import edited, fuzz, spliced
from hypothesis import strategies as st
from typed_expressions import TypedExpression

from ragtune import InputError, Workload
from ragtune.limits import MAX_DEPTH, MAX_STATEMENT_CHARACTERS
from tuner.ops import program_of
from tuner.ops.ir import FUNCTIONS, RANKS, REDUCTIONS, Scatter, show

WORDS = [*"()[],+-*/%<>=!&|. 01ixb_\n\0\u00e9", *FUNCTIONS, *REDUCTIONS, *RANKS, "not", "and", "//", "**", "len", "inf"]
WORDS += ["1e999", "0x1", "1j", "...", "2147483648", "if", "lambda", "None", "1if", "0_0", "+=", "scale"]
LEAVES = ["i", "j", "d", "b", "0", "3", "-1", "0.5", "2147483648", "inf", "len(i)", "x[i,d]", "w[d]", "ids[i]", "z"]
FORMS = [f"({{}} {op} {{}})" for op in ("+", "-", "*", "/", "//", "%", "<", "==", "and", "|")]
FORMS += ["-{}", "(not {})", "{} < {} <= {}", "exp({})", "maximum({}, {})", "where({}, {}, {})", "x[{},{}]", "w[{}]"]
FORMS += ["sum(j, {})", "max(j, {}, {})", "softmax(i, {})", "mean({}, {})"]
FORMS += ["int({})", "pow({}, {})", "argmax(j, {})", "topk(j, {}, d)", "argtopk(j, {}, d, {})", "logsumexp(j, {})"]
TERMS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner, inner),
    max_leaves=20,
)
OPERATOR = expression(
    {"i": "offsets", "j": "offsets", "d": 8},
    {"x": "id", "w": "d", "ids": {"dims": ["i"], "index_into": "d"}},
    "out[i,d] = x[i,d]",
)


def statements_of(operator, compute):
    return program_of(operator.model_copy(update={"compute": tuple(compute)})).statements


def assert_parsed_or_refused(operator, compute):
    try:
        statements = statements_of(operator, compute)
    except InputError as error:
        assert re.match(r"compute\[\d+\]|dims\.|outputs", str(error))
        return
    # A scatter, and a tensor that the parser adds, have no spelling that it reads.
    if any(isinstance(each.value, Scatter) or not each.target.name.isidentifier() for each in statements):
        return
    if any(each.target.dtype in ("int8", "uint8", "int32", "bool") for each in statements):
        return  # It would bring such a result into its type's range a second time.
    shown = [f"{each.target.name}[{','.join(each.target.dims)}] = {show(each.value)}" for each in statements]
    assert statements_of(operator, [text.replace("[] =", " =") for text in shown]) == statements


@fuzz(150, 2000)
def test_any_term_is_parsed_or_refused(draw):
    assert_parsed_or_refused(OPERATOR, [f"out[i,d] = {draw(TERMS)}"])


@fuzz(200, 3000)
def test_a_mistyped_statement_is_parsed_or_refused(draw):
    operator = draw(st.sampled_from([RandomExpression, TypedExpression]))(draw(st.integers(0, 200))).operator
    compute = list(operator.compute)
    at = draw(st.integers(0, len(compute) - 1))
    compute[at] = spliced(draw, compute[at], st.sampled_from(WORDS) | st.characters())
    assert_parsed_or_refused(operator, compute)


EXAMPLES = [json.loads(path.read_text()) for path in sorted(Path(__file__).parents[3].glob("examples/*.json"))]


@fuzz(40, 1500)
def test_an_edited_operator_is_refused_or_has_a_default_schedule(draw):
    workload = draw(st.sampled_from(EXAMPLES))
    try:
        operator = Workload.parse(workload | {"operator": edited(draw, workload["operator"])}).operator
        space = BACKEND.space(operator, HOST, 1)
    except InputError as error:
        assert str(error).encode()
    else:
        assert space.default in space


@pytest.mark.parametrize("form", ["-{}", "exp({})", "{}+1", "not {}", "w[{}]", "sum(j,{})", "1<({})<2", "({})|i<1"])
def test_nesting_is_refused_at_any_depth_past_the_limit(form):
    term, depth = "i", 0
    while len(text := f"out[i] = {term}") <= MAX_STATEMENT_CHARACTERS:
        if depth > MAX_DEPTH and depth % 16 == 1:
            with pytest.raises(InputError, match=r"at most 32 deep|too many nested parentheses"):
                statements_of(OPERATOR, [text])
        term, depth = form.format(term), depth + 1


def test_terms_that_double_at_each_level_are_refused():
    term = "i"
    for _ in range(10):
        term = f"0 < ({term}) < 1 "
    with pytest.raises(InputError, match="too large"):
        statements_of(OPERATOR, [f"out[i] = {term}"])
