import numpy as np
import pytest

from ragtune import Workload
from ragtune.runtime.chunking import CHUNK_TOKENS
from service.models import budget
from service.models.lengths import chunked, fitted


def workload(**shapes):
    return Workload(operator={"kind": "model", "digest": "0" * 64}, shapes=shapes)


def test_shares_spend_the_whole_budget_in_the_order_of_the_weights():
    random = np.random.default_rng(0)
    for _ in range(300):
        weights, trials = random.lognormal(0, 2, random.integers(1, 12)), int(random.integers(0, 500))
        shares = np.array(budget.shares(trials, weights.tolist()))
        assert shares.sum() == trials and (np.diff(shares[np.argsort(weights)]) >= 0).all()
        if (searched := shares > 0).any():
            assert shares[searched].min() >= min(trials, budget.FEWEST_TRIALS)
            assert np.abs(shares - trials * weights / weights[searched].sum())[searched].max() < 1


@pytest.mark.parametrize(
    ("share", "had", "pays"),
    [(1, 0, True), (0, 0, False), (8, 4, True), (7, 4, False), (70, 60, False), (75, 60, True)],
)
def test_a_search_is_resumed_only_for_a_good_many_more_trials(share, had, pays):
    assert budget.pays(share, had) == pays


def test_every_form_of_shapes_is_cut_to_the_positions():
    assert fitted(workload(batches=[[3, 90], [0, 41]]), 40)[0] == {"batches": [[0, 40], [3, 40]]}
    shapes, note = fitted(workload(distribution={"name": "uniform", "max": 80}, batch_size=[1, 8]), 40)
    assert max(shapes["histogram"]) == 40 and shapes["batch_size"] == {"1": 1, "8": 1} and "50.0%" in note
    for limit in (None, 40):
        assert fitted(workload(lengths=[40]), limit) == ({"batch_size": 32, "histogram": {"40": 1}}, None)


def test_kernels_are_tuned_on_the_chunks_that_the_runtime_gives_them():
    length = CHUNK_TOKENS // 4
    mixed = workload(lengths=[length], batch_size={1: 5, 6: 2, 64: 1})
    assert chunked(mixed, 1)["batch_size"] == {1: 5, 4: 3}
    assert chunked(mixed, 2)["batch_size"] == {1: 5, 6: 2, 8: 1}
    assert chunked(workload(lengths=[CHUNK_TOKENS * 9]), 1)["batch_size"] == {1: 1}
    assert chunked(workload(batches=[[length] * 6, [length]]), 1) == {"batches": [[length], [length] * 3, [length] * 3]}
