import numpy as np
import pytest

from ragtune import InputError, Workload
from workers.measuring.plan import plan_for

ATTENTION = {"kind": "attention", "heads": 8, "head_dim": 64}
GIB = 1 << 30


def workload(operator, batch_size, **distribution):
    shapes = {"batch_size": batch_size, "distribution": {"name": "lognormal", "sigma": 0.8, **distribution}}
    return Workload.parse({"operator": operator, "shapes": shapes})


def test_long_sequences_get_one_batch_that_is_typical():
    long = workload(ATTENTION, 8, median=1000, max=14050)
    ((_, batch),) = plan_for(long, False, 16 * GIB).batches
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
