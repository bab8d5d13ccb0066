"""The form for a new job loses nothing, and does nothing twice."""

import re

import model_jobs as models
import pytest
from pages import button, card, forgive
from playwright.sync_api import expect


@pytest.fixture
def stack_urls():
    return {}


@pytest.fixture
def form(page, rig):
    page.goto(rig.stack.url)
    page.get_by_role("link", name="New job").click()
    return page


def choose(page, label, name, content):
    page.get_by_label(label).set_input_files({"name": name, "mimeType": "text/plain", "buffer": content})


def test_the_preview_names_the_source_that_is_used(form, rig):
    choose(form, "Length file", "myLog.csv", b"In,Out\n2,7\n6,8\n")
    expect(form.get_by_role("alert")).to_have_text(
        "myLog.csv has several columns of numbers: choose a Column from In, Out"
    )
    choose(form, "Length file", "log.csv", b"name,tokens\na,2\nb,6\n")
    expect(card(form, "Preview")).to_contain_text("From log.csv, column tokens")
    form.get_by_label("Or paste lengths").fill("30\n90\n")
    form.get_by_label("Or paste lengths").blur()
    expect(card(form, "Preview")).to_contain_text("from 30 to 90")
    expect(form.get_by_label("Length file")).to_have_value("")
    choose(form, "Length file", "log.csv", b"2\n6\n")
    expect(card(form, "Preview")).to_contain_text("from 2 to 6")
    button(form, "Use what is pasted").click()
    button(form, "Start job").click()
    form.wait_for_url("**/jobs/*")
    stored = rig.http.get(f"/v1/workloads/{next(rig.client.jobs()).workload_hash}").json()
    assert stored["shapes"]["histogram"] == {"30": 1, "90": 1}
    forgive(form, "422")


def test_starting_again_after_a_lost_answer_makes_no_second_job(form, rig):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    form.route("**/v1/jobs", lose_the_answer, times=2)
    form.get_by_label("Or paste lengths").fill("3, 9, 4")
    for _ in range(2):
        button(form, "Start job").click()
        expect(form.get_by_role("alert")).to_contain_text("does not answer")
        form.reload()
        expect(card(form, "Preview")).to_contain_text("3 lengths")
    button(form, "Start job").click()
    form.wait_for_url("**/jobs/*")
    assert len(list(rig.client.jobs())) == 1
    form.go_back()
    expect(card(form, "Preview")).to_contain_text("3 lengths")
    button(form, "Start job").click()
    form.wait_for_url("**/jobs/*")
    assert len(list(rig.client.jobs())) == 2
    forgive(form, "ERR_FAILED")


def test_typed_work_stays_and_a_fault_is_pointed_at(form, rig, tmp_path):
    rig.board()
    form.reload()
    compute = '["out[b,d] = mean(i, x[i,d] * Missing[i,d])"]'
    form.get_by_label("Kind").select_option("expression")
    form.get_by_label("compute").fill(compute)
    form.get_by_label("Device").select_option("one")
    (tmp_path / "log.txt").write_text("2\n6\n")
    form.get_by_label("Length file").set_input_files(tmp_path / "log.txt")
    form.get_by_label("Kind").select_option("linear")
    form.get_by_label("bias").check()
    form.get_by_label("Kind").select_option("expression")
    expect(form.get_by_label("compute")).to_have_value(compute)
    form.get_by_role("link", name="Devices").click()
    form.go_back()
    expect(form.get_by_label("compute")).to_have_value(compute)
    expect(form.get_by_label("Device", exact=True)).to_have_value("one")
    expect(card(form, "Preview")).to_contain_text("From log.txt")

    button(form, "Start job").click()
    left_edges = """(alert, marks) => marks.map(mark => {
        const text = alert.firstChild, at = text.data.lastIndexOf(mark, text.data.indexOf("^")), range = new Range();
        range.setStart(text, at), range.setEnd(text, at + 1);
        return Math.round(range.getBoundingClientRect().left);
    })"""
    name, caret = form.get_by_role("alert").evaluate(left_edges, ["Missing", "^"])
    assert name == caret

    form.go_back()
    form.get_by_role("link", name="New job").click()
    form.get_by_label("Kind").select_option("linear")
    expect(form.get_by_label("bias")).to_be_checked()
    forgive(form, "422")


def test_labels_are_read_a_line_at_a_time(form, rig):
    form.get_by_label("Or paste lengths").fill("3, 9, 4")
    for typed, fault in (("a=1\nteam", "KEY=VALUE, not “team”"), ("a=1\na=2", "“a” is given twice"), ("=1", "empty")):
        form.get_by_label("Labels").fill(typed)
        button(form, "Start job").click()
        expect(form.get_by_role("alert")).to_contain_text(fault)
    form.get_by_label("Labels").fill("team = <b>search</b>\n\n__proto__=a=b\nempty=\n")
    button(form, "Start job").click()
    form.wait_for_url("**/jobs/*")
    assert [job.labels for job in rig.client.jobs()] == [{"team": "<b>search</b>", "__proto__": "a=b", "empty": ""}]
    forgive(form, "422")


def test_a_model_is_uploaded_and_chosen(form, rig):
    models.upload(rig, "earlier", layers=1)
    form.get_by_label("Kind").select_option("model")
    choose(form, "Or upload one", "notes.zip", b"not a model")
    expect(form.get_by_role("alert")).to_be_visible()
    with models.importing_in_process({}):
        choose(form, "Or upload one", "My Encoder.onnx", b"{}")
        expect(form.get_by_label("Model", exact=True).locator("option:checked")).to_contain_text("My Encoder")
    form.get_by_label("Or paste lengths").fill("3, 9, 4")
    button(form, "Start job").click()
    form.wait_for_url("**/jobs/*")
    form.get_by_role("link", name="Jobs").first.click()
    expect(form.get_by_role("row").nth(1)).to_contain_text("My Encoder")
    forgive(form, "422")


def test_a_comparison_is_asked_for_and_its_gains_are_shown(form, rig):
    board = rig.board()
    board.relative = lambda order: 0.5
    board.gains = {"baselines": {"padded": 0.015}, "peak_share": 0.62, "not_measured": {"pytorch": "it is absent"}}
    form.get_by_label("Kind").select_option("linear")
    form.get_by_label("in_features").fill("96")
    form.get_by_label("out_features").fill("160")
    form.get_by_label("Or paste lengths").fill("3, 9, 4")
    form.get_by_label("Trials").fill("2")
    form.get_by_label("Compare the winner").check()
    button(form, "Start job").click()
    form.wait_for_url("**/jobs/*")
    rig.work(board)
    assert next(rig.client.jobs()).compare
    shown = re.compile(r"Over padding3\.00×.*Over PyTorchnot measuredit is absent.*Share of peak62%")
    expect(form.locator(".gains")).to_contain_text(shown)
    form.get_by_role("link", name="Workload", exact=True).click()
    expect(card(form, re.compile("Gains on"))).to_contain_text(shown)
