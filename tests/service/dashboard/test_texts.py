"""A model's texts, over REST and in the form."""

from unittest import mock

import model_jobs
import pytest
from models import write_model
from pages import button, card, forgive
from playwright.sync_api import expect

import ragtune
from service.models import importer, importing

TEXTS = [" ".join(["the"] * thes + ["cat"] * cats) for thes in range(1, 9) for cats in range(1, 9)]
"""Each word is a token, and the tokenizer adds two."""
TABLE = ("title,text\n" + "".join(f"A tale,{text}\n" for text in TEXTS)).encode()


@pytest.fixture
def stack_urls():
    return {}


@pytest.fixture
def model(rig, tmp_path):
    """It has a tokenizer. It is imported in this process, which saves starting a child for each step."""
    with (
        mock.patch.object(importing, "_in_a_child", importer.compile_upload),
        mock.patch.object(importer, "make_probes", return_value=b"probes"),
    ):
        yield rig.client.upload_model(write_model(tmp_path / "tiny", layers=1))


def choose(page, label, name, content):
    page.get_by_label(label).set_input_files({"name": name, "mimeType": "text/plain", "buffer": content})


def test_texts_have_one_digest_as_a_file_as_bytes_or_as_a_list(rig, model, tmp_path):
    (tmp_path / "corpus.csv").write_bytes(TABLE)
    sent = rig.client.upload_texts(model.digest, tmp_path / "corpus.csv", ["text"])
    assert (sent.count, sent.pairs, sent.shapes.histogram["4"], sent.shapes.histogram["11"]) == (64, False, 1, 8)
    assert rig.client.upload_texts(model.digest, TEXTS) == rig.client.upload_texts(model.digest, TABLE, "text") == sent
    for texts, message in [
        (tmp_path / "corpus.csv", r"corpus.csv has several columns of text: choose with \?column= from title, text"),
        (["a", "\ud800"], "entry 2: the text is not valid Unicode"),
        ([], "holds no texts"),
    ]:
        with pytest.raises(ragtune.RequestError, match=message):
            rig.client.upload_texts(model.digest, texts)
    with pytest.raises(ragtune.RequestError) as refusal:
        rig.client.upload_texts("0" * 64, TEXTS)
    assert refusal.value.status == 404


def test_the_form_takes_texts_and_a_quality_in_place_of_lengths(page, rig, model):
    model_jobs.board(rig)
    page.goto(f"{rig.stack.url}/new")
    page.get_by_label("Kind").select_option("model")
    page.get_by_label("Model", exact=True).select_option(model.digest)
    choose(page, "Length file", "corpus.csv", TABLE)
    expect(card(page, "Preview")).to_contain_text("corpus.csv holds texts, not lengths: for a model, give those under")
    page.get_by_label("Length file").set_input_files([])
    choose(page, "File of texts", "corpus.csv", TABLE)
    expect(card(page, "Preview")).to_contain_text("choose a Text column from title, text")
    page.get_by_label("Text column").fill("text")
    page.get_by_label("Quality").fill("0.999")
    page.get_by_label("Batch size").fill("8")
    expect(card(page, "Preview")).to_contain_text("64 lengths from 4 to 18")
    button(page, "Start job").click()
    page.wait_for_url("**/jobs/*")
    expect(page.locator(".stat", has_text="Quality asked")).to_contain_text("0.999")
    expect(card(page, "Speed against quality")).to_contain_text("No plan is timed yet")
    [job] = rig.client.jobs()
    assert (job.operator.quality, job.operator.texts) == (0.999, rig.client.upload_texts(model.digest, TEXTS).digest)
    rig.step()
    assert rig.http.get(f"/v1/dashboard/jobs/{job.id}").json()["task"] is None
    forgive(page, "422")
