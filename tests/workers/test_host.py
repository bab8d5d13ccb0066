import os

import pytest

from ragtune import InputError
from workers.host import parse_core_sets


@pytest.fixture(autouse=True)
def _twelve_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)))


def test_core_sets_read_as_taskset_reads_them():
    assert parse_core_sets(["0-2", "4,6,9-11"]) == [{0, 1, 2}, {4, 6, 9, 10, 11}]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["3-1"], "such as 0-3"),
        ([""], "such as"),
        (["all"], "such as"),
        (["10-12"], "CPU 12"),
        (["0-3", "3"], "two sets"),
    ],
)
def test_bad_core_sets_are_named(texts, message):
    with pytest.raises(InputError, match=message):
        parse_core_sets(texts)
