"""Marks for the tests that need not run on both stacks every time."""

import pytest

one_stack = pytest.mark.parametrize("stack_urls", ["embedded"], indirect=True)
fleet_only = pytest.mark.parametrize("stack_urls", ["fleet"], indirect=True)
fleet_in_full = pytest.mark.parametrize(
    "stack_urls", ["embedded", pytest.param("fleet", marks=pytest.mark.full)], indirect=True
)
