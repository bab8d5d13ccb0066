"""Builds tiny models and their bundles for with_sentence_transformers.py, which needs a process without TVM."""

import shutil
from pathlib import Path

import pytest
from apart import run_tests
from graphs import model_bundle
from manual import ROOT
from models import edit_json, import_path, write_model, write_modules
from text_models import write_colbert, write_splade

TESTS = Path(__file__).with_name("with_sentence_transformers.py")


def write_bundles(*folders):
    for folder in folders:
        imported = import_path(folder)
        bundle = model_bundle(imported.graph, "float32", imported.text, imported.tokenizer)
        folder.with_suffix(".ragtune").write_bytes(bundle)


def write_prompted(folder):
    """It leaves prompts out of its pooling, and does not normalise."""
    write_model(folder, layers=1)
    pooling = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "include_prompt": False}
    write_modules(folder, ("Pooling", pooling))
    prompts = {"query": "ask: ", "document": "tell: ", "topic": "about: "}
    settings = {"prompts": prompts, "default_prompt_name": "topic", "similarity_fn_name": "dot"}
    edit_json(folder / "config_sentence_transformers.json", **settings)
    return folder


def write_loadable_splade(folder):
    """The library finds its pooling only under the sparse encoder's own modules."""
    modules = write_splade(folder) / "modules.json"
    modules.write_text(modules.read_text().replace("models.SpladePooling", "sparse_encoder.modules.SpladePooling"))
    edit_json(folder / "config_sentence_transformers.json", model_type="SparseEncoder")
    return folder


@pytest.mark.full
def test_a_loaded_bundle_answers_as_the_original_does(tmp_path):
    write_bundles(
        write_model(tmp_path / "plain", layers=1),
        *(write_model(tmp_path / family, family, layers=1) for family in ("roberta", "xlm-roberta")),
        write_prompted(tmp_path / "prompted"),
        write_model(tmp_path / "reranker", labels=1, layers=1),
        write_model(tmp_path / "classifier", labels=3, layers=1),
        write_loadable_splade(tmp_path / "splade"),
        write_colbert(tmp_path / "colbert"),
    )
    shutil.copy(ROOT / "tests/compatibility/releases/0.1.0/model.ragtune", tmp_path / "old.ragtune")
    run_tests(TESTS, tmp_path)
