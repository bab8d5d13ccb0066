"""A model's pages."""

import graphs
import model_jobs as models
import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from db.models import Trial
from service.models.drawing import drawing
from tuner.graph.compiler import compile_graph

MARKUP = "<img src=x>model"


@pytest.fixture
def stack_urls():
    return {}


@pytest.mark.parametrize("layers", [1, 2, 5])
def test_layers_fold_into_one_and_keep_their_time(layers):
    steps = compile_graph(graphs.encoder(layers)).steps
    seconds = [1.0 + call.kernel for call in steps.calls]
    folded, whole = drawing(steps, seconds, fold=True), drawing(steps, seconds, fold=False)
    one_layer = drawing(compile_graph(graphs.encoder(1)).steps, [], fold=False)
    assert [node["label"] for node in folded["nodes"]] == [node["label"] for node in one_layer["nodes"]]
    assert folded["edges"] == one_layer["edges"] and (folded["layer"] or {"times": 1})["times"] == layers
    assert whole["layer"] is None and sum("kernel" in node for node in whole["nodes"]) == len(steps.calls)
    assert sum(node.get("seconds", 0) for node in folded["nodes"]) == sum(seconds)


@pytest.mark.full
def test_a_models_job_from_the_form_to_its_graph_and_its_time_by_kernel(page, rig):
    board, model = models.board(rig), models.upload(rig, MARKUP)
    page.goto(f"{rig.stack.url}/new")
    page.get_by_label("Kind").select_option("model")
    page.get_by_label("Model", exact=True).select_option(model.digest)
    page.get_by_label("Or paste lengths").fill("5, 99")
    page.get_by_label("Trials").fill("12")
    page.get_by_label("Strategy").select_option("random")
    page.get_by_role("button", name="Start job").click()
    expect(page.get_by_text("Not checked yet")).to_be_visible()
    expect(page.get_by_text("were cut to 40")).to_be_visible()
    rig.work(board)

    expect(page.get_by_role("heading", level=1)).to_have_text(f"{MARKUP} succeeded")
    times, graph = (page.get_by_role("region", name=name, exact=True) for name in ("Time by kernel", "Graph"))
    expect(times.get_by_role("button")).to_have_count(model.kernels)
    expect(times.get_by_role("button").first).to_contain_text("linear+add+gelu")
    expect(graph).to_contain_text("× 2")
    graph.get_by_role("button", name="every call").click()
    expect(graph.locator(".call")).to_have_count(model.calls)
    graph.locator(".call", has_text="attention").first.click()
    expect(page.get_by_role("heading", name="The search for kernel")).to_contain_text("attention")
    expect(page.get_by_role("region", name="Trials", exact=True).get_by_role("row")).to_have_count(1 + 4)

    page.get_by_role("link", name="Workload", exact=True).click()
    expect(page.get_by_label("Loop nest B")).to_contain_text(f"kernel {model.kernels - 1}:")
    expect(page.get_by_role("region", name="Use it")).to_contain_text("model(input_ids=input_ids, offsets=offsets)")

    calibration = models.calibrate(rig, model)
    page.goto(f"{rig.stack.url}/jobs/{models.submit(rig, model, precision='int8', calibration=calibration.digest).id}")
    expect(page.get_by_role("region", name="Error by layer").locator(".bar")).to_have_count(len(calibration.layers))


@pytest.mark.full
def test_the_time_between_kernels_is_shown_and_the_pages_fit_a_phone(page, rig):
    model = models.upload(rig, "sentence_transformers_paraphrase_multilingual_MiniLM_L12_v2")
    job = models.tune(rig, models.board(rig), model, precision="int8", calibration=models.calibrate(rig, model).digest)
    with rig.service.write() as session:
        session.execute(update(Trial).where(Trial.findings.is_not(None)).values(seconds=Trial.seconds * 1.25))
    (profile,) = job.refresh().kernels()
    assert profile.between_seconds + sum(one.seconds for one in profile.kernels) == pytest.approx(
        job.results[0].best_seconds
    )
    page.set_viewport_size({"width": 320, "height": 700})
    ends = {"/": "sentence", "/workloads": "sentence", f"/workloads/{job.workload_hash}": "Meaning"}
    for path, text in (ends | {f"/jobs/{job.id}": "Changes from the default"}).items():
        page.goto(rig.stack.url + path)
        expect(page.locator("main")).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth") <= 320, path
    expect(page.locator(".bar", has_text="between kernels")).to_contain_text("20%")
