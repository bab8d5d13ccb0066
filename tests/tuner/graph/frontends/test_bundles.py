"""From a model's files to a bundle with default schedules, against sentence-transformers."""

import numpy as np
import pytest
from graphs import model_bundle
from models import LONGEST, VOCABULARY, upload_of
from originals import PAIRS, REAL, TEXTS, recorded

import ragtune
from ragtune.errors import InputError
from tuner.graph.check import check_model, make_probes
from tuner.graph.frontends import import_model


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def load(upload):
    imported = import_model(upload)
    return ragtune.load(model_bundle(imported.graph, "float32", imported.text, imported.tokenizer))


@pytest.mark.parametrize("name", ["minilm", full("mpnet"), full("modules"), full("distilbert")])
def test_embed_matches_sentence_transformers(originals, name, tmp_path):
    model, (inputs, expected) = load(upload_of(REAL.get(name, originals / name), tmp_path)), recorded(originals, name)
    np.testing.assert_allclose(model.embed(TEXTS), expected["sentence_embedding"], atol=1e-4, rtol=0)
    found = model(input_ids=inputs["input_ids"], offsets=inputs["offsets"])
    np.testing.assert_allclose(found, expected["last_hidden_state"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["bert-cross", full("ms-marco"), full("distilbert-cross")])
def test_score_matches_sentence_transformers(originals, name, tmp_path):
    model, (inputs, expected) = load(upload_of(REAL.get(name, originals / name), tmp_path)), recorded(originals, name)
    np.testing.assert_allclose(model.score(PAIRS), expected["scores"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(model(**inputs), expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        "hf_script_mpnet_eager",
        *map(full, ["fused_script", "rotary_script17", "keras_dynamic", "encoder_fixed_sequence"]),
    ],
)
@pytest.mark.full
def test_an_export_passes_the_check_against_onnx_runtime(originals, name, tmp_path):
    upload = upload_of(originals / name / "model.onnx", tmp_path)
    model = load(upload)
    assert check_model(model, make_probes(upload, import_model(upload))).error < 1e-4
    if name.startswith("hf"):
        with pytest.raises(InputError, match=str(VOCABULARY)):
            model(input_ids=np.array([VOCABULARY]), offsets=np.array([0, 1]))
        with pytest.raises(InputError, match=str(LONGEST)):
            model(input_ids=np.full(LONGEST + 1, 5), offsets=np.array([0, LONGEST + 1]))
