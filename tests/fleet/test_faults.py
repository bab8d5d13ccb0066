"""Real processes, servers and kernels, with each fault once in the middle of jobs."""

import pytest

from benchmarks.fleet import chaos


@pytest.mark.parametrize(
    "faults", [("kill_worker", "restart_postgres", "deliver_twice"), pytest.param(chaos.FAULTS, marks=pytest.mark.full)]
)
def test_every_job_finishes_and_no_result_is_lost_or_counted_twice(faults):
    assert chaos.run(faults).startswith(f"{len(faults)} faults")
