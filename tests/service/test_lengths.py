import numpy as np
import pytest
from scipy import stats

from ragtune import Workload
from service import lengths

OPERATOR = {"kind": "attention", "heads": 1, "head_dim": 8}
LOGNORMAL = {"name": "lognormal", "median": 40, "sigma": 0.6, "max": 512}


def workload(sample=None, operator=OPERATOR, **shapes):
    return Workload(operator=operator, shapes=shapes if sample is None else {"lengths": sample, **shapes})


def draw(count, median=40, seed=0):
    return np.random.default_rng(seed).lognormal(np.log(median), 0.6, count).round().clip(1, 512).astype(int)


@pytest.mark.parametrize("seed", range(5))
def test_the_distance_is_kolmogorov_s(seed):
    one, other = draw(300, seed=seed), draw(200, 30 + 10 * seed, seed + 9)
    found = lengths.compare(workload(one), workload(other))
    assert found["distance"] == pytest.approx(stats.ks_2samp(one, other).statistic)
    assert found["lengths"]["offsets"]["seen"]["mean"] == pytest.approx(other.mean())


@pytest.mark.parametrize(
    ("seen", "drifted"),
    [
        (workload(draw(5000)), False),
        (workload(draw(12)), False),
        (workload(draw(5000, 60)), True),
        (workload([*draw(5000), *[4000] * 100]), True),
        (workload(draw(5000), batch_size=4), True),
    ],
    ids=["the same", "too few to tell", "longer", "a new tail", "smaller batches"],
)
def test_drift_is_told_from_chance(seen, drifted):
    assert lengths.compare(workload(distribution=LOGNORMAL), seen)["drifted"] is drifted


def test_each_argument_has_its_own_bars():
    records = [{"offsets": 1, "kv_offsets": 100}, {"offsets": 1, "kv_offsets": 195}, {"offsets": 3, "kv_offsets": 101}]
    queries, keys = lengths.describe(workload(records, OPERATOR | {"cross": True}))["arguments"]
    assert (queries["name"], queries["shares"]) == ("offsets", pytest.approx([2 / 3, 0, 1 / 3]))
    assert (keys["start"], keys["width"], keys["shares"]) == (100, 2, pytest.approx([2 / 3, *[0] * 46, 1 / 3]))
