"""What earlier releases stored opens whole."""

import gzip
import io
import json
import zipfile
from contextlib import contextmanager

import gpus
import httpx
import numpy as np
import pytest
from cpus import inputs

import ragtune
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


def assert_holds(found, kept, where):
    """Later releases may add fields, and call an exact match stale."""
    if isinstance(kept, dict):
        assert kept.keys() <= found.keys(), where
        for name in kept:
            assert_holds(found[name], kept[name], f"{where} {name}")
    elif isinstance(kept, list):
        assert len(found) == len(kept), where
        for pair in zip(found, kept, strict=True):
            assert_holds(*pair, where)
    else:
        assert found == kept or (kept, found) == ("exact", "stale"), where


@contextmanager
def served(settings):
    with running(settings, search=False, worker=False) as stack:
        headers = {"Authorization": f"Bearer {stack.token}"}
        with httpx.Client(base_url=stack.url, headers=headers, timeout=60, trust_env=False) as http:
            yield http


def assert_serves(release, http, kinds=("kernel", "model")):
    for path, kept in read(release, "answers.json").items():
        assert_holds(http.get(path).raise_for_status().json(), kept, path)
    for kind in kinds:
        digest = read(release, "calls.json")["hashes"][kind]
        loaded = ragtune.load(http.get(f"/v1/workloads/{digest}/bundle").raise_for_status().content)
        (assert_kernel_runs if kind == "kernel" else assert_model_runs)(release, loaded)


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


def test_a_gpu_s_bundle_runs(release):
    assert_kernel_runs(release, ragtune.load(release / "gpu.ragtune", device="opencl:0"))


@pytest.mark.parametrize("takes_the_cubin", [True, False])
def test_a_cuda_bundle_loads_and_launches(release, monkeypatch, takes_the_cubin):
    """Behind a stand-in for CuPy, which runs no machine code."""
    stored, device = read_bundle(release / "cuda.ragtune"), gpus.behind_cupy()
    image, before = GpuImage.from_bytes(stored.binaries[stored.manifest.libraries[0].digest]), set(gpus.cupy().loaded)
    monkeypatch.setattr(gpus.cupy(), "refused", [] if takes_the_cubin else [image.cubin])
    kernel = ragtune.load(release / "cuda.ragtune", device=device)
    (module,) = set(gpus.cupy().loaded) - before
    assert module.code == (image.cubin if takes_the_cubin else image.source.encode())
    gpus.cupy().log.clear()
    assert kernel(**inputs(kernel.manifest.operator, [5, 70])).shape == (75, 2, 16)
    assert [what for what, _ in gpus.cupy().log].count("launch") == len(image.plan.launches)
    assert "kernel.cu" in get_executor("cuda").source_files(stored, kernel.library)


@pytest.mark.filterwarnings("ignore:this CPU lacks")
@pytest.mark.parametrize("later_generator", [False, True])
def test_a_database_opens(release, tmp_path, monkeypatch, later_generator):
    backend = get_backend("cpu")
    monkeypatch.setattr(type(backend), "generator_version", backend.generator_version + later_generator)
    (tmp_path / "ragtune.db").write_bytes(gzip.decompress((release / "ragtune.db.gz").read_bytes()))
    with served(Settings(tmp_path)) as http:
        assert_serves(release, http)
        names = [each["name"] for kind in ("tokens", "devices") for each in http.get(f"/v1/{kind}").json()["items"]]
        assert names == ["keeper", "board"]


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
            headers = {"Content-Type": "application/octet-stream"}
            http.post(route, content=(release / name).read_bytes(), headers=headers).raise_for_status()
        assert_serves(release, http, ["kernel", "model"] if with_weights else ["kernel"])


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:this CPU lacks")
def test_a_stored_model_gets_todays_tokenizer_with_its_next_job(release, tmp_path):
    (tmp_path / "ragtune.db").write_bytes(gzip.decompress((release / "ragtune.db.gz").read_bytes()))
    path = f"/v1/workloads/{read(release, 'calls.json')['hashes']['model']}"
    with served(Settings(tmp_path)) as http:
        stored = http.get(path).json()
        workload = {name: stored[name] for name in ("operator", "shapes")}
        http.post("/v1/jobs", json={"workload": workload}).raise_for_status()
        bundle = http.get(f"{path}/bundle").raise_for_status().content
    assert zipfile.ZipFile(io.BytesIO(bundle)).read("tokenizer.json") == import_model(release / "tiny.upload").tokenizer
    assert_model_runs(release, ragtune.load(bundle))
