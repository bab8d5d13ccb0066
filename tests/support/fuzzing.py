"""Seeded fuzzing: a quick run by default, and a longer one under `full`. FUZZ_SEED in the environment varies it."""

import copy
import os

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

SEED = int(os.environ.get("FUZZ_SEED", "1"))
_HANG_MILLISECONDS = 60_000
_ODD = [None, True, 0, 1, -1, 2, 7, 2**31, 2**63, 10**30, 0.5, 1e308, float("nan"), "", "x", "\0", "\ud800", [], {}]
VALUES = st.recursive(
    st.sampled_from(_ODD),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["", "x", "1"]), inner, max_size=2),
    max_leaves=3,
)


def fuzz(quick, full):
    """Make a test of a function that draws what it needs. Its first argument draws from a strategy."""

    def make(check):
        @pytest.mark.parametrize("examples", [quick, pytest.param(full, marks=pytest.mark.full)])
        def test(examples):
            @seed(SEED)
            @settings(
                max_examples=examples,
                database=None,
                deadline=_HANG_MILLISECONDS,
                suppress_health_check=[HealthCheck.too_slow],
            )
            @given(st.data())
            def run(data):
                check(data.draw)

            run()

        return test

    return make


def spliced(draw, content, pieces):
    """Text or bytes with a few short stretches replaced."""
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(content)))
        content = content[:at] + draw(pieces) + content[at + draw(st.integers(0, 4)) :]
    return content


def edited(draw, fields):
    """A JSON value with a few of its parts removed, or replaced by an odd value or by another of its parts."""
    holder = [copy.deepcopy(fields)]
    for _ in range(draw(st.integers(1, 2))):
        places = list(_places(holder))
        parent, key = places[draw(st.integers(0, len(places) - 1))]
        action = draw(st.sampled_from(["replace", "copy", "remove"]))
        if action == "copy":
            other, other_key = places[draw(st.integers(0, len(places) - 1))]
            parent[key] = copy.deepcopy(other[other_key])
        elif action == "remove" and parent is not holder:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(draw(VALUES))
    return holder[0]


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])
