"""A service, a builder, and a Cortex-A76 under qemu that does not build: all as users start them."""

import json
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from commands import command_line
from cpus import HOST, assert_matches, inputs
from models import write_model

import ragtune
from measure.bench.peers import FAMILIES
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.model_bundle import read_model_bundle

CLASS = "emulated-cortex-a76-neon"
SHORT = {"batch_size": 2, "lengths": [0, 3, 14]}
MATRIX = {"lengths": [13]}
GATHER = json.loads((Path(__file__).parents[4] / "examples" / "neighbour_sum.json").read_text())["operator"]
WORKLOADS = [
    ({"kind": "linear", "in_features": 22, "out_features": 12, "bias": True, "precision": "int8"}, SHORT),
    ({"kind": "attention", "heads": 2, "kv_heads": 1, "head_dim": 4, "causal": True}, SHORT),
    ({"kind": "grouped_matmul", "groups": 3, "in_features": 9, "out_features": 4}, {"batches": [[3, 0, 9]]}),
    ({"kind": "segment_reduce", "features": 6, "reduce": "max", "dtype": "float16"}, SHORT),
    ({"kind": "segment_softmax", "features": 5}, SHORT),
    ({"kind": "layer_norm", "features": 10, "dtype": "bfloat16"}, SHORT),
    ({"kind": "vgemm"}, {"batch_size": 2, "lengths": [{"m_offsets": 5, "n_offsets": 9, "k_offsets": 7}]}),
    (
        {"kind": "paged_attention", "heads": 2, "head_dim": 4, "page_size": 4},
        {"batch_size": 2, "lengths": [{"offsets": 1, "kv_offsets": 9}]},
    ),
    ({"kind": "moe", "experts": 3, "top_k": 2, "features": 8, "hidden": 4}, SHORT),
    ({"kind": "embedding_bag", "features": 6, "rows": 50}, SHORT),
    ({"kind": "trmm"}, MATRIX),
    ({"kind": "tradd"}, MATRIX),
    ({"kind": "trmul"}, MATRIX),
    ({**GATHER, "dims": {**GATHER["dims"], "n": {"typical": 50}, "d": 6}}, SHORT),
]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with command_line(tmp_path_factory.mktemp("arm")) as cli:
        _, url = cli.serve()
        board = cli.start("worker", "--server", url, "--emulate", "cortex-a76", "--no-build", "--json")
        attached = json.loads(board.stdout.readline() or board.stderr.read())
        with ragtune.Client(url) as client:
            yield SimpleNamespace(cli=cli, url=url, client=client, board=board, **attached)


def test_the_list_has_every_operator():
    assert {operator["kind"] for operator, _ in WORKLOADS} >= set(FAMILIES) - {"model"}


@pytest.mark.parametrize(
    ("operator", "shapes"),
    WORKLOADS,
    ids=[operator["kind"] for operator, _ in WORKLOADS],
)
@pytest.mark.full
def test_an_operator_is_built_by_one_worker_and_checked_by_the_board(fleet, operator, shapes):
    job = fleet.client.submit({"operator": operator, "shapes": shapes}, 0, devices=[CLASS], compare=True).wait()
    (result,) = job.results
    assert (job.state, result.timing, result.device, result.device_class) == (
        "succeeded",
        "emulated",
        fleet.name,
        CLASS,
    )
    assert result.best_seconds > 0
    assert (list(result.baselines), set(result.not_measured)) == (["padded"], {"onnxruntime", "pytorch", "peak_share"})
    for process in (psutil.Process(fleet.board.pid), *psutil.Process(fleet.board.pid).children()):
        assert "tvm" not in Path(f"/proc/{process.pid}/maps").read_text()


@pytest.mark.full
def test_one_job_tunes_for_both_and_one_bundle_serves_both(fleet):
    cli, server = fleet.cli, ["--server", fleet.url]
    workload = {"operator": {"kind": "segment_reduce", "features": 8, "reduce": "sum"}, "shapes": SHORT}
    both = ["--device", CLASS, "--device", HOST.device_class, "--strategy", "random"]
    cli.run("tune", cli.write("w.json", workload), "--trials", 2, *both, "--out", "both.ragtune", *server)

    libraries = read_bundle(cli.folder / "both.ragtune").manifest.libraries
    tuned = {each.target.device_class: each.provenance["timing"] for each in libraries if not each.target.is_baseline}
    assert tuned == {CLASS: "emulated", HOST.device_class: "measured"}
    assert {each.target.arch for each in libraries if each.target.is_baseline} == {"aarch64", HOST.arch}
    kernel = ragtune.load(cli.folder / "both.ragtune")
    assert kernel.library.target == HOST
    arrays = inputs(kernel.manifest.operator, [4, 0, 9])
    assert_matches(kernel.manifest.operator, kernel(**arrays), arrays)

    digest = ragtune.Workload.parse(workload).hash
    with pytest.raises(ragtune.InputError, match="several device classes"):
        fleet.client.best(digest)
    assert "(emulated)" in cli.run("best", digest, "--device", CLASS, "--out", "arm.ragtune", *server).stdout
    if HOST.arch != "aarch64":
        with pytest.raises(ragtune.RagtuneError, match=r"it is for Linux .*aarch64 neon \(emulated cortex-a76\)"):
            ragtune.load(cli.folder / "arm.ragtune")
    row = next(line for line in cli.run("devices", *server).stdout.splitlines() if CLASS in line)
    assert row.split()[-4:] == ["emulated", "does", "not", "build"]


@pytest.mark.full
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_model_is_checked_under_qemu_and_one_bundle_serves_both(fleet, precision):
    cli, folder = fleet.cli, write_model(fleet.cli.folder / precision, layers=1)
    options = ("--lengths", cli.write("lengths.txt", "3\n12\n"), "--batch-size", 2, "--precision", precision)
    both = ("--device", CLASS, "--device", HOST.device_class, "--server", fleet.url)
    job = cli.json("model", folder, *options, *both, "--trials", 0, "--out", "model.ragtune")
    profiles = fleet.client.job(job["id"]).kernels()
    timings = {each["device_class"]: {kernel["timing"] for kernel in each["kernels"]} for each in profiles}
    assert timings == {CLASS: {"emulated"}, HOST.device_class: {"measured"}}
    assert all(each["check"]["error"] < (1e-4 if precision == "float32" else 0.2) for each in profiles)
    for kernel in read_model_bundle(cli.folder / "model.ragtune").kernels:
        assert {each.target.arch for each in kernel.manifest.libraries} == {"aarch64", HOST.arch}
    assert ragtune.load(cli.folder / "model.ragtune").embed("a b").shape == (32,)
    assert cli.json("check", "model.ragtune", "--threshold", 100_000)["passed"]
    for process in (psutil.Process(fleet.board.pid), *psutil.Process(fleet.board.pid).children()):
        assert "tvm" not in Path(f"/proc/{process.pid}/maps").read_text()


@pytest.mark.full
def test_a_quality_is_refused_on_an_emulated_board_and_searched_on_one_that_does_not_build(fleet):
    cli, folder = fleet.cli, write_model(fleet.cli.folder / "for a quality", layers=1)
    texts = cli.write(
        "texts.txt", "".join(f"{' '.join(map(chr, range(97, 98 + n % 9)))} {chr(97 + n // 9)}\n" for n in range(99))
    )
    options = ("model", folder, "--texts", texts, "--quality", 0.99, "--trials", 0, "--server", fleet.url)
    assert "a quality is searched by real times" in cli.run(*options, "--device", CLASS, status=2).stderr
    board = cli.start("worker", "--server", fleet.url, "--name", "small", "--no-build", "--json")
    assert json.loads(board.stdout.readline())["name"] == "small"
    job = cli.json(*options, "--device", "small")
    assert (job["state"], job["results"][0]["device"]) == ("succeeded", "small") and job["quality"]["measured"] >= 0.99
