from benchmarks.suite import table
from measure.bench.results import Comparison, Entry


def cell(case, file, peer_seconds, over_padding=None):
    peers = [
        Entry(library="pytorch_bfloat16", layout="loop", seconds=0.5, timing="interleaved"),
        Entry(library="onnxruntime", layout="loop", seconds=peer_seconds, timing="interleaved"),
    ]
    comparison = Comparison(batch_size=32, batches=2, passes=3, seconds=1.0, default_seconds=1.25, peers=peers)
    contests = [comparison.model_dump(mode="json")]
    return {"case": case, "file": file, "threads": 1, "over_padding": over_padding, "contests": contests}


def test_the_table_has_geometric_means_over_float32_peers():
    cells = [cell("trmm", "512", 0.8), cell("attention", "short", 4.0, 9.0), cell("attention", "long", 1.0, 1.0)]
    assert list(table(cells, ["short", "long"]))[2:] == [
        "| `attention` | 1 | onnxruntime | 4.00 | 1.00 | **2.00** | 1.25 | 3.00 |",
        "| `trmm`, 512 | 1 | onnxruntime |  |  | **0.80** | 1.25 |  |",
    ]
