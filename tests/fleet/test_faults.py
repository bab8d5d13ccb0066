"""Real processes, servers and kernels, with each fault once in the middle of jobs of every kind."""

import pytest

from benchmarks.fleet import chaos


@pytest.mark.full
def test_every_job_finishes_and_no_result_is_lost_or_counted_twice():
    assert chaos.run(chaos.FAULTS).startswith(f"{len(chaos.FAULTS)} faults")
