"""Tuning draws indices as the workload says that they come."""

import numpy as np
import pytest

from measure.cases import Cases
from ragtune import InputError, Workload

BAGS = {"kind": "embedding_bag", "features": 1}
ZIPF = {"name": "zipf", "exponent": 1.2}


def timed_inputs(operator, lengths, **laws):
    workload = Workload.parse({"operator": operator, "shapes": {"batches": [lengths], "indices": laws}})
    return Cases(workload, 1 << 32, brief=True).planned(False)[0][1].arrays


@pytest.mark.parametrize("rows", [50, 3_000_000])
def test_zipf_makes_a_few_scattered_rows_popular(rows):
    indices = timed_inputs(BAGS | {"rows": rows}, [50_000], indices=ZIPF)["indices"]
    places, counts = np.unique(indices, return_counts=True)
    weights, order = np.arange(1.0, rows + 1) ** -1.2, np.argsort(-counts)
    np.testing.assert_allclose(counts[order[:4]] / 50_000, weights[:4] / weights.sum(), rtol=0.06)
    assert len(places) == pytest.approx((1 - (1 - weights / weights.sum()) ** 50_000).sum(), rel=0.05)
    assert np.abs(np.diff(places[order[:4]])).min() > 1


def test_distinct_indices_repeat_only_when_the_table_is_used_up():
    assert len(set(timed_inputs(BAGS | {"rows": 600}, [250, 250], indices="distinct")["indices"])) == 500
    assert np.bincount(timed_inputs(BAGS | {"rows": 100}, [250, 250], indices="distinct")["indices"]).max() == 5


def test_pages_are_distinct_and_the_pool_holds_them_all():
    paged = {"kind": "paged_attention", "heads": 1, "head_dim": 4, "page_size": 16}
    arrays = timed_inputs(paged, [{"offsets": 1, "kv_offsets": keys} for keys in (1000, 17, 0)])
    used = [*arrays["block_table"][0], *arrays["block_table"][1, :2]]
    assert len(set(used)) == 65 and 0 <= min(used) < max(used) < len(arrays["k_cache"]) < 82


def test_a_skew_of_experts_is_a_law_of_the_logits():
    moe = {"kind": "moe", "experts": 8, "top_k": 1, "features": 4, "hidden": 4}
    chosen = timed_inputs(moe, [20_000], router_logits=ZIPF)["router_logits"].argmax(1)
    weights = np.arange(1.0, 9) ** -1.2
    np.testing.assert_allclose(np.sort(np.bincount(chosen))[::-1] / 20_000, weights / weights.sum(), atol=0.01)


def test_a_law_is_part_of_the_hash_and_none_changes_nothing():
    def workload(**fields):
        return Workload.parse({"operator": BAGS | {"rows": 9}, "shapes": {"lengths": [3], **fields}})

    assert workload(indices={}) == workload() != workload(indices={"indices": ZIPF})
    assert (
        Workload.parse(workload(indices={"indices": "distinct"}).to_json()).shapes.indices["indices"].name == "distinct"
    )
    for laws, problem in [({"table": ZIPF}, "no input with indices"), ({"indices": "zipf"}, "zipf takes an exponent")]:
        with pytest.raises(InputError, match=problem):
            workload(indices=laws)
