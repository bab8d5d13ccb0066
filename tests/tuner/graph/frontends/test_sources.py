import io
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import huggingface_hub
import pytest
from models import import_path, upload_of, write_json, write_model
from padded import write_onnx

from ragtune.errors import InputError
from tuner.graph.frontends import files, hub, import_model
from tuner.graph.frontends.sources import gather_to


def gather_source(model):
    with tempfile.NamedTemporaryFile() as upload:
        gather_to(model, Path(upload.name))
        return upload.read()


def names(model):
    return zipfile.ZipFile(io.BytesIO(gather_source(str(model)))).namelist()


def test_an_upload_holds_only_what_is_read_and_is_the_same_each_time(tmp_path):
    folder = write_model(tmp_path / "model")
    first = gather_source(str(folder))
    for name in ("pytorch_model.bin", "modeling.py", ".env", "model.onnx"):
        (folder / name).write_text("other")
    os.utime(folder / "config.json", (1e9, 1e9))
    assert gather_source(str(folder)) == first
    assert gather_source(shutil.make_archive(tmp_path / "own", "zip", tmp_path, "model")) == first


def test_a_zip_of_the_folder_itself_is_imported(tmp_path):
    write_model(tmp_path / "my model")
    shutil.make_archive(tmp_path / "own", "zip", tmp_path, "my model")
    assert import_model(tmp_path / "own.zip").text.max_length == 24


def test_an_encoder_may_be_in_a_folder_below(tmp_path):
    inner = write_model(tmp_path / "model/0_Transformer")
    shutil.move(inner / "1_Pooling", inner.parent)
    modules = (inner / "modules.json").read_text().replace('"path": ""', '"path": "0_Transformer"')
    (inner.parent / "modules.json").write_text(modules)
    assert import_path(inner.parent).text.max_length == 24


def test_an_onnx_file_brings_its_weights_and_the_tokenizer_above_it(tmp_path):
    (write_model(tmp_path) / "onnx").mkdir()
    found = names(write_onnx(tmp_path / "onnx/other.onnx", external=True))
    assert {"model.onnx", "weights.data", "tokenizer.json", "modules.json"} <= set(found)
    assert "model.safetensors" not in found


def test_an_onnx_file_without_a_tokenizer_comes_alone(tmp_path):
    (tmp_path / "config.json").write_text("of something else")
    assert names(write_onnx(tmp_path / "mine.onnx")) == names(tmp_path) == ["model.onnx"]
    write_onnx(tmp_path / "yours.onnx")
    with pytest.raises(InputError, match=r"several ONNX files \(mine.onnx, yours.onnx\)"):
        gather_source(str(tmp_path))


def test_a_pickle_is_never_read(tmp_path):
    folder = write_model(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    shutil.make_archive(tmp_path / "own", "zip", folder)
    for attempt in (
        lambda: gather_source(str(folder)),
        lambda: gather_source(str(folder / "pytorch_model.bin")),
        lambda: import_model(tmp_path / "own.zip"),
    ):
        with pytest.raises(InputError, match=r"pytorch_model\.bin is a pickle.*never reads one.*safetensors"):
            attempt()


@pytest.mark.parametrize("name", ["", "./absent", "absent.onnx", "a/b/c", "two words", "a/../b"])
def test_what_is_neither_a_path_nor_a_name_is_refused(name):
    with pytest.raises(InputError, match="there is no file or folder"):
        gather_source(name)


def test_without_the_hub_a_name_is_looked_for_in_its_cache(tmp_path, monkeypatch):
    def unreachable(repository):
        raise OSError("no route")

    folder = write_model(tmp_path / "model")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    with pytest.raises(
        InputError, match=r"'some/model' is not a file or folder, and the .* hub did not give it: no route"
    ):
        gather_source("some/model")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: str(folder / "config.json"))
    assert gather_source("some/model") == gather_source(str(folder))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "neither a whole ONNX file nor a zip"),
        (b"some text", "neither a whole ONNX file nor a zip"),
        (b"PK\3\4 and no more", "zip is damaged"),
        (b"PK\5\6" + bytes(18), "neither model.safetensors nor an ONNX file"),
    ],
)
def test_an_upload_that_is_no_model_is_refused(tmp_path, content, message):
    (tmp_path / "upload").write_bytes(content)
    with pytest.raises(InputError, match=message):
        import_model(tmp_path / "upload")


def test_a_zip_that_unpacks_to_too_much_is_refused(tmp_path, monkeypatch):
    upload = upload_of(write_model(tmp_path / "model"), tmp_path)
    monkeypatch.setattr(files, "MAX_UNPACKED_MODEL_BYTES", 1000)
    with pytest.raises(InputError, match="zip unpacks to"):
        import_model(upload)


def test_importing_loads_no_framework(tmp_path):
    uploads = [upload_of(write_model(tmp_path / "model"), tmp_path), write_onnx(tmp_path / "model.onnx")]
    program = """
import pathlib, sys
from tuner.graph.frontends import import_model
for name in sys.argv[1:]:
    import_model(pathlib.Path(name))
print(sorted({"torch", "transformers", "tvm"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program, *uploads], text=True) == "[]\n"


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """A model in a real cache of the hub, which cannot be reached."""

    def unreachable(repository):
        raise OSError("no route")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub, "_listing_of", lambda repository, snapshot: tmp_path / f"{snapshot.name}.json")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    folder = write_model(tmp_path / "hub/models--some--model/snapshots" / ("a" * 40))
    write_json(folder / "config_sentence_transformers.json", {})
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs/main").write_text(folder.name)
    return folder


@pytest.mark.parametrize("name", ["modules.json", "sentence_bert_config.json", "tokenizer_config.json"])
def test_a_file_that_the_cache_lacks_is_absent_only_if_the_hub_said_so(snapshot, name):
    (snapshot / name).unlink()
    with pytest.raises(InputError, match=rf"\(no route\), and its cache lacks {name}"):
        gather_source("some/model")
    (marks := snapshot.parents[1] / ".no_exist" / snapshot.name).mkdir(parents=True)
    (marks / name).touch()
    assert gather_source("some/model") == gather_source(str(snapshot))


def test_a_model_that_was_fetched_once_is_whole_or_refused_without_the_hub(snapshot, monkeypatch):
    (snapshot / "modules.json").unlink()
    with monkeypatch.context() as online:
        listed = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.*")]
        online.setattr(huggingface_hub, "list_repo_files", lambda repository: listed)
        online.setattr(huggingface_hub, "hf_hub_download", lambda repository, name: snapshot / name)
        fetched = gather_source("some/model")
    assert gather_source("some/model") == fetched
    (snapshot / "tokenizer_config.json").unlink()
    with pytest.raises(InputError, match=r"its cache lacks tokenizer_config\.json"):
        gather_source("some/model")


def test_a_map_of_special_tokens_changes_the_upload_only_if_it_changes_the_tokens(tmp_path):
    first = gather_source(str(write_model(tmp_path)))
    write_json(tmp_path / "special_tokens_map.json", {"cls_token": "[CLS]", "mask_token": "[MASK]"})
    assert gather_source(str(tmp_path)) == first
    write_json(tmp_path / "special_tokens_map.json", {"cls_token": "[MASK]"})
    assert "special_tokens_map.json" in names(tmp_path)
