"""What earlier releases stored opens whole."""

import gzip
import io
import itertools
import json
import shutil
import zipfile
from contextlib import contextmanager

import gpus
import httpx
import numpy as np
import pytest
from c_libraries import run_example
from cpus import as_tuple, assert_close, inputs
from hosting import hosted

import ragtune
from ragtune.integrations.c import export
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.executors import cpu
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.executors.gpu.plan import GpuImage
from service.embedded.stack import running
from service.settings import Settings
from tuner.backends import get_backend
from tuner.graph.frontends import import_model


def read(release, name):
    return json.loads((release / name).read_text())


def assert_kernel_runs(release, kernel):
    calls = read(release, "calls.json")
    arrays = {name: np.array(values, np.float32) for name, values in calls["arrays"].items()}
    bound = kernel.bind(weight=arrays["weight"], bias=arrays["bias"])
    for result in (kernel(**arrays, offsets=[0, 2, 5]), bound(x=arrays["x"], offsets=[0, 2, 5])):
        np.testing.assert_allclose(result, calls["result"], atol=1e-5)


def assert_model_runs(release, model):
    calls = read(release, "calls.json")
    np.testing.assert_allclose(model.embed(calls["texts"]), calls["vectors"], atol=1e-5)


def assert_quality_holds(release, model):
    """Its layers may be narrow, and each CPU rounds those in its own way."""
    calls = read(release, "calls.json")
    assert (model.embed(calls["texts"]) * calls["vectors"]).sum(axis=1).min() > 0.99


def assert_operator_runs(release, kernel, name="typed"):
    with np.load(release / f"{name}.npz") as kept:
        arrays = {key: values if values.ndim else values.item() for key, values in kept.items()}
    expected = [arrays.pop(key) for key in sorted(arrays) if key.startswith("result")]
    constants = {key: arrays.pop(key) for key in kernel.manifest.signature.constants}
    for results in (kernel(**constants, **arrays), kernel.bind(**constants)(**arrays)):
        for found, result in zip(as_tuple(results), expected, strict=True):
            assert (found.shape, found.dtype) == (result.shape, result.dtype)
            assert_close(found, result, 1e-5, name)


CHECKS = {
    "kernel": assert_kernel_runs,
    "model": assert_model_runs,
    "typed": assert_operator_runs,
    "quality": assert_quality_holds,
}


def assert_holds(found, kept, where, tolerance=0):
    """Later releases may add fields, and call an exact match stale."""
    if isinstance(kept, dict):
        assert kept.keys() <= found.keys(), where
        for name in kept:
            assert_holds(found[name], kept[name], f"{where} {name}", tolerance)
    elif isinstance(kept, list):
        assert len(found) == len(kept), where
        for pair in zip(found, kept, strict=True):
            assert_holds(*pair, where, tolerance)
    elif isinstance(kept, float):
        assert found == pytest.approx(kept, rel=0, abs=tolerance), where
    else:
        assert found == kept or (kept, found) == ("exact", "stale"), where


@contextmanager
def served(settings):
    with running(settings, search=False, worker=False) as stack:
        headers = {"Authorization": f"Bearer {stack.token}"}
        with httpx.Client(base_url=stack.url, headers=headers, timeout=60, trust_env=False) as http:
            yield http


def assert_serves(release, http, but=(), is_imported=False):
    for path, kept in read(release, "answers.json").items():
        if is_imported:  # A service numbers its own changes, and dates a workload from when it first saw it.
            kept.pop("change_id", None)
            if path.startswith("/v1/workloads?"):
                kept["items"] = [{name: each[name] for name in ("hash", "operator", "jobs")} for each in kept["items"]]
        assert_holds(http.get(path).raise_for_status().json(), kept, path)
    for kind, digest in read(release, "calls.json")["hashes"].items():
        if kind not in but:
            CHECKS[kind](release, ragtune.load(http.get(f"/v1/workloads/{digest}/bundle").raise_for_status().content))


def upload(http, route, path):
    http.post(route, content=path.read_bytes(), headers={"Content-Type": "application/octet-stream"}).raise_for_status()


def restored(release, home):
    (home / "ragtune.db").write_bytes(gzip.decompress((release / "ragtune.db.gz").read_bytes()))
    return Settings(home)


def test_hashes_stay(release):
    for digest, kept in read(release, "hashes.json").items():
        workload = ragtune.Workload.parse(kept["workload"])
        assert (workload.hash, workload.operator_hash) == (digest, kept["operator_hash"]), kept["workload"]


@pytest.mark.filterwarnings("ignore:this CPU lacks")
@pytest.mark.parametrize("oldest_cpu", [False, True])
def test_bundles_run(release, monkeypatch, oldest_cpu):
    if oldest_cpu:
        monkeypatch.setattr(cpu, "host_flags", frozenset)
    kernel, model = (ragtune.load(release / f"{kind}.ragtune", threads=2) for kind in ("kernel", "model"))
    assert (kernel.threads, model.threads, model.outputs[0]) == (2, 2, "last_hidden_state")
    assert not oldest_cpu or all(each.target.is_baseline for each in (kernel.library, *model.libraries))
    assert_kernel_runs(release, kernel)
    assert_model_runs(release, model)


@pytest.mark.filterwarnings("ignore:this CPU lacks")
@pytest.mark.parametrize("oldest_cpu", [False, True])
def test_the_newer_kinds_of_bundle_run(second_or_later, monkeypatch, oldest_cpu):
    if oldest_cpu:
        monkeypatch.setattr(cpu, "host_flags", frozenset)
    names = [path.stem for path in second_or_later.glob("*.npz")]
    assert {"typed", "scatter", "paged", "moe", "int4", "bag"} <= set(names)
    for name in names:
        assert_operator_runs(second_or_later, ragtune.load(second_or_later / f"{name}.ragtune"), name)
    assert_quality_holds(second_or_later, ragtune.load(second_or_later / "quality.ragtune"))


@pytest.mark.full
def test_a_hosted_model_answers_as_it_did(second_or_later):
    with hosted(second_or_later / "model.ragtune") as host:
        for path, kept in read(second_or_later, "host.json").items():
            answer = host.post(path, **kept["request"])
            if "id" in kept["answer"]:  # Each answer in Cohere's form has a new one.
                kept["answer"]["id"] = answer["id"]
            assert_holds(answer, kept["answer"], path, tolerance=1e-5)


@pytest.mark.full
def test_a_c_program_and_its_header_work_with_todays_export(second_or_later, tmp_path):
    export(second_or_later / "typed.ragtune", tmp_path)
    for name in ("example.c", "ragtune_bundle.h"):
        shutil.copy(second_or_later / name, tmp_path)
    printed = run_example(tmp_path)
    assert "best, 4 values" in printed and "place, 4 values" in printed


def test_a_gpu_s_bundle_runs(release):
    assert_kernel_runs(release, ragtune.load(release / "gpu.ragtune", device="opencl:0"))


@pytest.mark.parametrize("takes_the_cubin", [True, False])
def test_a_cuda_bundle_loads_and_launches(release, monkeypatch, takes_the_cubin):
    """Behind a stand-in for CuPy, which runs no machine code."""
    stored, device = read_bundle(release / "cuda.ragtune"), gpus.behind_cupy()
    image, before = GpuImage.from_bytes(stored.binaries[stored.manifest.libraries[0].digest]), set(gpus.cupy().loaded)
    # Release 0.1.0 kept one module of CUDA C++. Later ones keep a module for each kernel, with its PTX.
    sources = {each.cubin: each.ptx for each in image.compiled.values()} or {image.cubin: image.source}
    monkeypatch.setattr(gpus.cupy(), "refused", [] if takes_the_cubin else list(sources))
    kernel = ragtune.load(release / "cuda.ragtune", device=device)
    codes = {module.code for module in set(gpus.cupy().loaded) - before}
    assert codes == (set(sources) if takes_the_cubin else {source.encode() for source in sources.values()})
    gpus.cupy().log.clear()
    assert kernel(**inputs(kernel.manifest.operator, [5, 70])).shape == (75, 2, 16)
    assert [what for what, _ in gpus.cupy().log].count("launch") == len(image.plan.launches)
    files = get_executor("cuda").source_files(stored, kernel.library)
    assert files["kernel.py" if image.compiled else "kernel.cu"] == image.source.encode()


@pytest.mark.filterwarnings("ignore:this CPU lacks")
@pytest.mark.parametrize("later_generator", [False, True])
def test_a_database_opens(release, tmp_path, monkeypatch, later_generator):
    backend = get_backend("cpu")
    monkeypatch.setattr(type(backend), "generator_version", backend.generator_version + later_generator)
    with served(restored(release, tmp_path)) as http:
        assert_serves(release, http)
        names = [each["name"] for kind in ("tokens", "devices") for each in http.get(f"/v1/{kind}").json()["items"]]
        assert names == ["keeper", "board"]


def test_the_dashboard_compares_old_schedules_with_the_default_of_their_time(release, tmp_path, monkeypatch):
    backend, digest = get_backend("cpu"), read(release, "calls.json")["hashes"]["kernel"]
    monkeypatch.setattr(type(backend), "generator_version", backend.generator_version + 1)
    with served(restored(release, tmp_path)) as http:
        (job,) = http.get("/v1/jobs", params={"workload_hash": digest}).json()["items"]
        default, other = read(release, "answers.json")[f"/v1/jobs/{job['id']}/trials"]["items"]
        task = http.get(f"/v1/dashboard/jobs/{job['id']}").json()["task"]
        compared = http.get(f"/v1/dashboard/workloads/{digest}/compare", params={"a": "default", "b": other["id"]})
    assert (task["stale"], task["default_schedule"]) == (True, default["schedule"])
    assert {knob["name"]: knob["a"] for knob in compared.json()["knobs"] if knob["a"] is not None} == default[
        "schedule"
    ]


def test_a_stream_of_events_resumes_where_an_earlier_release_left_it(second_or_later, tmp_path):
    first, *later = read(second_or_later, "events.json").values()
    settings = restored(second_or_later, tmp_path)
    with running(settings, search=False, worker=False) as stack, ragtune.Client(stack.url, stack.token) as client:
        assert_holds(list(itertools.islice(client.events(after=first["id"]), len(later))), later, "events")


@pytest.mark.filterwarnings("ignore:this CPU lacks")
def test_an_export_without_labels_imports(second_or_later, tmp_path):
    """It is in an older version of the format, with gains."""
    path = f"/v1/workloads/{read(second_or_later, 'calls.json')['hashes']['kernel']}/best"
    with served(Settings(tmp_path)) as http:
        upload(http, "/v1/history", second_or_later / "unlabelled.jsonl.gz")
        best, kept = http.get(path).json(), read(second_or_later, "answers.json")[path]
    assert (best["pinned"], best["schedule"], best["baselines"]) == (True, kept["schedule"], kept["baselines"])
    assert best["baselines"]["padded"] > 0


@pytest.mark.filterwarnings("ignore:this CPU lacks")
@pytest.mark.parametrize(
    ("stack_urls", "with_weights"),
    [("embedded", False), pytest.param("fleet", True, marks=pytest.mark.full)],
    indirect=["stack_urls"],
)
def test_an_export_imports(release, tmp_path, stack_urls, with_weights):
    """An export leaves a model's weights out, so its bundle is served once they are uploaded again."""
    uploads = {"/v1/history": "history.jsonl.gz"} | ({"/v1/models": "tiny.upload"} if with_weights else {})
    with served(Settings(tmp_path, **stack_urls)) as http:
        for route, name in uploads.items():
            upload(http, route, release / name)
        unserved = ["quality"] if with_weights else ["model", "quality"]
        assert_serves(release, http, but=unserved, is_imported=True)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:this CPU lacks")
def test_a_stored_model_gets_todays_tokenizer_with_its_next_job(release, tmp_path):
    path = f"/v1/workloads/{read(release, 'calls.json')['hashes']['model']}"
    with served(restored(release, tmp_path)) as http:
        stored = http.get(path).json()
        workload = {name: stored[name] for name in ("operator", "shapes")}
        http.post("/v1/jobs", json={"workload": workload}).raise_for_status()
        bundle = http.get(f"{path}/bundle").raise_for_status().content
    assert zipfile.ZipFile(io.BytesIO(bundle)).read("tokenizer.json") == import_model(release / "tiny.upload").tokenizer
    assert_model_runs(release, ragtune.load(bundle))
