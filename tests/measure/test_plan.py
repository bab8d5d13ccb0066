import numpy as np
import pytest

from measure.plan import plan_for
from ragtune import InputError, Workload

ATTENTION = {"kind": "attention", "heads": 8, "head_dim": 64}
GIB = 1 << 30


def workload(operator, batch_size, **distribution):
    shapes = {"batch_size": batch_size, "distribution": {"name": "lognormal", "sigma": 0.8, **distribution}}
    return Workload.parse({"operator": operator, "shapes": shapes})


def test_long_sequences_get_one_batch_that_is_typical():
    long = workload(ATTENTION, 8, median=1000, max=14050)
    ((_, batch),) = plan_for(long, True, 16 * GIB).batches
    mean = np.mean([(each["offsets"] ** 2).sum() for each in long.draw(8, 2000, 5)])
    assert (batch["offsets"] ** 2).sum() == pytest.approx(mean, rel=0.2)


def test_every_batch_size_is_timed_and_finals_get_other_batches():
    mixed = workload(ATTENTION, [4, 32], median=40, max=512)
    seen, unseen = (
        {(size, tuple(batch["offsets"])) for size, batch in plan_for(mixed, held_out, GIB).batches}
        for held_out in (False, True)
    )
    assert {size for size, _ in seen} == {4, 32}
    assert not seen & unseen


@pytest.mark.parametrize(
    ("operator", "batch_size"),
    [({"kind": "linear", "in_features": 2**20, "out_features": 2**20}, 1), (ATTENTION, 2**20)],
)
def test_a_workload_too_big_for_memory_is_refused_before_it_is_allocated(operator, batch_size):
    with pytest.raises(InputError, match=r"too big for this device's memory: measuring it takes [\d,.]+ GiB, and 16"):
        plan_for(workload(operator, batch_size, median=400, max=512), False, 16 * GIB)


@pytest.mark.parametrize(("batch_size", "median", "count"), [(64, 1500, 4), (1, 30000, 1)])
def test_trials_of_very_long_sequences_get_a_cheaper_sample_and_finals_the_whole_batch(batch_size, median, count):
    long = workload(ATTENTION, batch_size, median=median, max=32768)
    trial, final = (plan_for(long, held_out, 64 * GIB) for held_out in (False, True))
    ((_, sample),), ((_, whole),) = trial.batches, final.batches
    assert (trial.is_thinned, len(sample["offsets"])) == (True, count)
    assert (final.is_thinned, len(whole["offsets"])) == (False, batch_size)
    assert (sample["offsets"] ** 2).sum() < (whole["offsets"] ** 2).sum() / 10
    assert not plan_for(workload(ATTENTION, 32, median=100, max=512), False, GIB).is_thinned
