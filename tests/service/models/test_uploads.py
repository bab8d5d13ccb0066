import hashlib
import io
import subprocess
import sys
import zipfile

import model_jobs
import pytest
from models import edit_json, write_model

import ragtune
from ragtune.uploads import open_upload
from service.api import guard
from service.models import importing

BINARY = {"Content-Type": "application/octet-stream"}


@pytest.fixture
def stack_urls():
    return {}


def test_a_model_is_known_by_the_digest_of_its_upload_and_imported_once(rig):
    model = model_jobs.upload(rig, "<b>first</b>")
    assert model.digest == hashlib.sha256(b"{}").hexdigest()
    assert (model.name, model.max_length, model.inputs) == ("<b>first</b>", 40, ["input_ids", "token_type_ids"])
    again = rig.http.post("/v1/models", content=iter([b"{", b"}"]), headers=BINARY)
    assert (again.status_code, again.json()) == (200, model) == (200, rig.http.get(again.headers["Location"]).json())
    other = model_jobs.upload(rig, layers=1)
    page = rig.http.get("/v1/models?limit=1").json()
    assert page["items"] + rig.http.get("/v1/models", params={"cursor": page["next"]}).json()["items"] == [other, model]


def test_a_model_that_cannot_be_imported_is_refused_with_the_cause(rig, tmp_path):
    edit_json(write_model(tmp_path / "model") / "config.json", model_type="gpt2")
    with pytest.raises(ragtune.RequestError, match="gpt2") as refusal:
        rig.client.upload_model(tmp_path / "model")
    assert refusal.value.status == 422
    with pytest.raises(ragtune.RequestError, match="ONNX"):
        rig.client.upload_model(b"not a model at all")
    with pytest.raises(ragtune.RequestError, match="the body is empty"):
        rig.client.upload_model(b"")
    with pytest.raises(ragtune.InputError, match=r"cannot read .*absent"):
        rig.client.upload_model(tmp_path / "absent")
    assert rig.http.get("/v1/models").json()["items"] == []


def test_an_import_that_takes_too_long_is_ended(rig, monkeypatch):
    monkeypatch.setattr(importing, "MAX_IMPORT_SECONDS", 0.01)
    with pytest.raises(ragtune.RequestError, match="longer than the limit"):
        rig.client.upload_model(b"slow")


def test_a_model_has_a_limit_of_its_own_and_needs_a_user(rig, monkeypatch):
    monkeypatch.setattr(guard, "MAX_BODY_BYTES", 1)
    monkeypatch.setattr(guard, "MAX_MODEL_BYTES", 1 << 20)
    assert model_jobs.upload(rig, layers=1).bytes > 1
    for body in (bytes(2 << 20), iter([bytes(1 << 20), b"more"])):
        refusal = rig.http.post("/v1/models", content=body, headers=BINARY)
        assert (refusal.status_code, refusal.json()["detail"]) == (413, "the body is larger than the limit of 1 MiB")
    assert "application/octet-stream" in rig.http.post("/v1/models", data={"a": "b"}).json()["detail"]
    monkeypatch.undo()
    assert rig.http_with(rig.token("reader")).post("/v1/models", content=b"a", headers=BINARY).status_code == 403


def test_a_folder_goes_without_hidden_files_and_other_forms_of_its_weights(tmp_path):
    folder = write_model(tmp_path / "model")
    with open_upload(folder) as file:
        first = file.read()
    for name in (".token", "pytorch_model.bin", "model.onnx"):
        (folder / name).write_text("left behind")
    with open_upload(folder) as file:
        assert file.read() == first
    assert {"model.safetensors", "1_Pooling/config.json"} <= set(zipfile.ZipFile(io.BytesIO(first)).namelist())


def test_the_api_loads_no_compiler_and_no_front_end():
    names = "{'tvm', 'xgboost', 'torch', 'onnx', 'onnxruntime', 'tuner.graph.frontends'}"
    code = f"import sys, service.app; sys.exit(str({names} & set(sys.modules)).replace('set()', '') or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)
