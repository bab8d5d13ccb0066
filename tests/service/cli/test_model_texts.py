"""`ragtune model --texts`, and what it reports of a quality."""

import json
import re
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from models import write_model
from playwright.sync_api import expect, sync_playwright

import ragtune
from ragtune.limits import FEWEST_TEXTS
from service.cli.model import model

WORDS = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran", "far", "up"]


def sentences(count):
    rng = np.random.default_rng(0)
    return sorted({" ".join(rng.choice(WORDS, rng.integers(3, 8))) for _ in range(2 * count)})[:count]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--quality 0.999", "add --texts FILE"),
        ("--texts many.txt --quality 0.999 --precision float32", "leave --precision out"),
        ("--texts many.txt --quality 0.999 --backend fpga", "give --precision int8 in its place"),
        ("--texts many.txt --precision int8 --calibration many.txt", "leave --calibration out"),
        ("--texts many.txt --quality 99.9", "above 0 and below 1"),
        ("--texts few.txt --quality 0.999", f"at least {FEWEST_TEXTS} different texts.*few.txt has 2: give more"),
        ("--texts many.txt --batch-size some", "--batch-size takes"),
        ("--texts many.txt --lengths two.csv", "--column is for the --texts file"),
        ("--texts two.csv", "give the file to --lengths"),
        ("--lengths many.txt", "with --texts"),
        ("--column text", "neither was given"),
    ],
)
def test_options_that_cannot_work_are_refused_before_the_model_is_looked_for(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "many.txt").write_text("\n".join(sentences(FEWEST_TEXTS)))
    (tmp_path / "few.txt").write_text("a cat\nthe dog\n" * FEWEST_TEXTS)
    (tmp_path / "two.csv").write_text("a,b\n1,2\n3,4\n")
    with pytest.raises(ragtune.InputError, match=message):
        CliRunner().invoke(model, ["absent.onnx", *options.split()], catch_exceptions=False)


@pytest.mark.full
def test_a_job_with_a_quality_is_reported_by_the_command_and_on_its_page(cli):
    texts, (_, url) = sentences(96), cli.serve()
    write_model(cli.folder / "tiny", layers=2)
    cli.write("corpus.jsonl", "".join(json.dumps({"title": "A tale", "text": text}) + "\n" for text in texts))
    options = ("--texts", "corpus.jsonl", "--column", "text", "--quality", 0.999, "--batch-size", 4, "--trials", 0)
    report = cli.run("model", "tiny", *options, "--server", url, "--out", "m.ragtune").stdout
    with ragtune.Client(url) as client:
        [job] = client.jobs()
    assert job.quality.measured >= job.quality.asked == 0.999
    assert f"cosine to float32 of {job.quality.measured:.6f} on {job.quality.held_out} held-out texts" in report
    [chosen] = [plan for plan in job.frontier if plan.chosen]
    assert re.search(rf"^{re.escape(chosen.name)} .* chosen$", report, re.MULTILINE)
    assert re.search(r"^\S*\*\S* +(float32|bfloat16|int8).* [01]", report, re.MULTILINE)
    assert "vectors = model.embed(texts)" in report
    assert ragtune.load(cli.folder / "m.ragtune").manifest.workload["shapes"]["batch_size"] == 4

    with sync_playwright() as playwright:
        page, faults = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("pageerror", faults.append)
        page.goto(f"{url}/jobs/{job.id}")
        expect(page.locator(".stat", has_text="Quality measured")).to_contain_text(f"{job.quality.measured:.6f}")
        plans = page.get_by_role("region", name="Speed against quality")
        expect(plans.get_by_role("row")).to_have_count(1 + len(job.frontier))
        expect(plans).to_contain_text(f"{chosen.name} (chosen)")
        drawn = plans.locator("canvas").evaluate(
            "canvas => Chart.getChart(canvas).data.datasets.map((set) => set.data)"
        )
        assert [point["x"] for point in drawn[0]] == [pytest.approx(1 - chosen.quality, abs=1e-7)]
        assert [point["x"] for point in drawn[2]] == [pytest.approx(0.001)] * 2
        expect(page.get_by_role("region", name="Precision by layer").get_by_role("img")).to_have_count(len(job.layers))
        expect(page.get_by_role("region", name="Use it")).to_contain_text("model.embed(")
        page.set_viewport_size({"width": 320, "height": 700})
        page.wait_for_function("() => document.documentElement.scrollWidth <= 320")
        assert not faults
