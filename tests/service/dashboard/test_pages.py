"""The dashboard in Chromium."""

import re
import time

import numpy as np
import pytest
from pages import button, card, confirm, saved
from playwright.sync_api import expect
from sqlalchemy import update

import ragtune
from db.models import Device, Trial

MARKUP = "<script>document.title='run'</script><img src=x> =cmd()"


@pytest.fixture
def stack_urls():
    """The pages are the same on both stacks, and test_figures.py runs their queries on each."""
    return {}


def drawn(canvas):
    """The points of each of a chart's series."""
    script = "canvas => window.Chart.getChart(canvas)?.data.datasets.map(one => [one.label, one.data])"
    return dict(canvas.page.wait_for_function(script, arg=canvas.element_handle()).json_value())


@pytest.mark.full
def test_a_real_job_from_the_form_to_its_bundle(page, cli):
    _, url = cli.serve()
    page.goto(url)
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    page.get_by_role("link", name="New job").click()
    page.get_by_label("Kind").select_option("linear")
    page.get_by_label("in_features").fill("48")
    page.get_by_label("out_features").fill("64")
    page.get_by_label("Length file").set_input_files(cli.folder / cli.write("lengths.csv", "id;tokens\na;2\nb;6\n"))
    page.get_by_label("Batch size").fill("2")
    page.get_by_label("Trials").fill("5000")
    expect(card(page, "Preview")).to_contain_text("2 lengths from 2 to 6. Padding would waste 20%")
    button(page, "Start job").click()

    expect(page.get_by_role("heading", level=1)).to_contain_text("running", timeout=300_000)
    expect(card(page, "Trials").get_by_role("row").nth(3)).to_be_visible(timeout=300_000)
    job = ragtune.Client(url).job(page.url.rpartition("/")[2])
    confirm(page, "Cancel job")
    expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")
    result, timed = job.refresh().results[0], [trial for trial in job.trials() if trial.seconds]
    expect(page.locator(".stat").first).to_contain_text(f"{result.speedup:.2f}×")
    expect(page.get_by_role("img", name=f"over {len(timed)} trials")).to_be_visible()
    series = drawn(card(page, "Best so far").get_by_role("img"))
    assert series["default schedule"][0]["y"] == pytest.approx(result.default_seconds)
    assert series["best so far"][-1]["y"] == pytest.approx(result.best_seconds)
    expect(card(page, "Time by phase")).to_contain_text("build")

    bundle = saved(page, "Download bundle")
    page.get_by_role("link", name="Workload", exact=True).click()
    expect(card(page, "Compare schedules").get_by_label("Loop nest B")).to_contain_text("tile")
    command, python = card(page, "Use it").locator("pre").all_inner_texts()
    cli.run(*command.split()[1:])
    assert (cli.folder / "linear.ragtune").read_bytes() == bundle.read_bytes()
    names = {"x": np.ones((5, 48), np.float32), "weight": np.ones((64, 48), np.float32), "offsets": [0, 5]}
    exec(python.replace("linear.ragtune", str(bundle)), names)
    assert (names["out"] == 48).all()
    page.get_by_role("link", name="Devices").click()
    expect(card(page, "Boards")).to_contain_text(result.device)


def test_a_waiting_job_says_why_and_then_moves_by_itself(page, rig):
    job = rig.submit(16, devices="rack")
    page.goto(rig.stack.url)
    expect(page.get_by_role("row").nth(1)).to_contain_text("waiting for a board or class named rack")
    page.get_by_role("link", name=job.id[:8]).click()
    expect(page.get_by_text("Waiting for a board or class named rack")).to_be_visible()
    board = rig.board("rack")
    board.relative = lambda order: 4 / order.schedule["tile_rows"]
    rig.work(board)
    expect(page.get_by_role("heading", level=1)).to_contain_text("succeeded")
    expect(card(page, "Which knobs mattered").get_by_role("button").first).to_contain_text("tile_rows")


def test_markup_stays_text_and_simulated_times_are_marked(page, rig):
    board = rig.board(MARKUP)
    timed = board.relative
    board.relative = lambda order: "build_error" if order.id % 5 == 0 and order.id < 12 else timed(order)
    job = rig.tune(board, 12, devices=MARKUP)
    with rig.service.write() as session:
        session.execute(update(Device).values(timing="simulated"))
        session.execute(update(Trial).where(Trial.status == "build_error").values(detail=MARKUP))
    rig.http.post(f"/v1/workloads/{job.workload_hash}/pin", json={"note": MARKUP}).raise_for_status()

    places = {
        "/": "Jobs",
        "/workloads": "Workloads",
        "/devices": "Boards",
        f"/workloads/{job.workload_hash}": "Changes",
    }
    for path, table in (places | {f"/jobs/{job.id}": "Trials"}).items():
        page.goto(rig.stack.url + path)
        expect(page.get_by_role("group", name=table, exact=True)).to_contain_text("simulated")
        assert page.locator("main script, main img").count() == 0
        if table not in ("Jobs", "Workloads"):
            expect(page.get_by_role("group", name=table, exact=True)).to_contain_text(MARKUP)
    card(page, "Failures").get_by_text("2 trials").click()
    expect(card(page, "Failures").locator("pre").first).to_have_text(MARKUP)
    expect(card(page, re.compile("Best so far")).get_by_role("heading")).to_contain_text("simulated")
    assert MARKUP in saved(page, "Export CSV").read_text()


def test_labels_are_shown_as_text_and_find_their_job(page, rig):
    job, _ = rig.submit(labels={"<b>team</b>": MARKUP, "run": "7"}), rig.submit()
    for path in (f"/jobs/{job.id}", "/"):
        page.goto(rig.stack.url + path)
        expect(page.get_by_role("group", name="Labels").locator("span")).to_have_text(
            [f"<b>team</b>={MARKUP}", "run=7"]
        )
        assert page.locator("main script, main img").count() == 0
    rows = page.get_by_role("group", name="Jobs", exact=True).get_by_role("link")
    expect(rows).to_have_count(2)
    page.get_by_label("Search").fill("run=7")
    expect(rows).to_contain_text([job.id[:8]])
    expect(rows).to_have_count(1)


def test_operating_from_the_pages(page, rig, tmp_path):
    job = rig.tune(rig.board(), 12)
    first, slowest = job.results[0].schedule, max(job.trials(), key=lambda trial: trial.seconds)
    page.goto(f"{rig.stack.url}/jobs/{job.id}")
    page.get_by_role("link", name=f"Compare trial {slowest.number}", exact=True).click()
    confirm(page, "Promote", "a trial run")
    assert rig.client.best(job.workload_hash).schedule == slowest.schedule
    confirm(page, "Roll back")
    confirm(page, "Pin")
    assert (rig.client.best(job.workload_hash).schedule, rig.client.best(job.workload_hash).pinned) == (first, True)
    record = card(page, "Record of changes").get_by_role("row")
    expect(record).to_contain_text(["When", "pinned", "rolled back", "a trial run", "won a job"])
    confirm(page, "Unpin")

    page.get_by_role("link", name="Devices").click()
    confirm(page, "Drain")
    assert rig.client.devices()[0].state == "drained"
    button(page, "Resume").click()
    expect(card(page, "Boards")).to_contain_text("idle")

    page.get_by_role("link", name="History").click()
    page.get_by_label("History file").set_input_files(saved(page, "Export history"))
    button(page, "Import").click()
    expect(card(page, "Import")).to_contain_text("Nothing was added")
    page.get_by_label("days ago").fill("0")
    button(page, "Preview").click()
    confirm(page, "Prune")
    expect(card(page, "Prune")).to_contain_text("Deleted")
    assert len(job.trials()) == 1


def test_signing_in_and_roles(page, rig):
    job = rig.tune(rig.board())
    reader = rig.token("reader", "auditor")
    page.goto(f"{rig.stack.url}/workloads/{job.workload_hash}")
    page.get_by_label("Token").fill("wrong")
    assert page.faults == []
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("unknown")
    assert "401" in page.faults.pop()
    page.get_by_label("Token").fill(f" {reader} ")
    page.keyboard.press("Enter")
    expect(button(page, "Pin")).to_be_disabled()
    assert saved(page, "Download").read_bytes().startswith(b"PK")
    page.reload()
    expect(page.get_by_text("auditor · reader")).to_be_visible()
    button(page, "Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_a_page_that_is_still_loading_asks_nothing_after_signing_out(page, rig):
    token, asked = rig.token("reader", "auditor"), []
    page.goto(rig.stack.url)
    page.get_by_label("Token").fill(token)
    page.on("request", lambda request: "/v1/" in request.url and asked.append(request.headers.get("authorization")))
    # The button is pressed as it appears, and the old page lives on while the reload waits for its answer.
    page.evaluate("""new MutationObserver(() => document.querySelector(".who + button")?.click())
        .observe(document.querySelector(".actions"), { childList: true })""")
    page.route(lambda url: url.rstrip("/") == rig.stack.url, lambda route: (time.sleep(1), route.continue_()))
    with page.expect_event("load"):
        page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert set(asked) == {f"Bearer {token}"}


def test_links_keys_themes_and_a_narrow_screen(page, rig):
    done, queued = rig.tune(rig.board(), 14), rig.submit(devices="elsewhere")
    page.emulate_media(color_scheme="dark")
    page.goto(rig.stack.url)
    expect(page.get_by_role("row")).to_have_count(3)
    page.keyboard.press("/")
    page.keyboard.type("linear")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    page.wait_for_url(lambda url: "q=linear" in url and "state=queued" in url)
    page.reload()
    expect(page.get_by_role("row")).to_contain_text(["Job", queued.id[:8]])
    expect(page.get_by_role("row")).to_have_count(2)

    dark = page.evaluate("getComputedStyle(document.body).color")
    button(page, "Switch between light and dark").press("Enter")
    page.set_viewport_size({"width": 360, "height": 700})
    ends = {"/": "Speed-up", "/new": "Start job", "/workloads": "Served", "/devices": "Boards", "/history": "Prune"}
    ends |= {f"/jobs/{done.id}": "Changes from the default", f"/workloads/{done.workload_hash}": "tile_rows"}
    for path, text in ends.items():
        page.goto(rig.stack.url + path)
        expect(page.locator("main")).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    assert page.evaluate("getComputedStyle(document.body).color") != dark


def test_the_form_offers_every_kind_and_names_a_fault(page, rig):
    page.goto(f"{rig.stack.url}/new")
    page.get_by_label("Or paste lengths").fill("3\n9\n")
    for kind in ("attention", "grouped_matmul", "segment_reduce", "layer_norm", "trmm", "expression"):
        page.get_by_label("Kind").select_option(kind)
        expect(card(page, "Preview")).to_contain_text("2 lengths from 3 to 9")
    page.get_by_label("Or paste lengths").fill("3\n-9\n")
    button(page, "Start job").click()
    expect(page.get_by_role("alert")).to_contain_text(["line 2", "line 2"])
    page.get_by_label("Or paste lengths").fill("3, 9, 4")
    button(page, "Start job").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("expression")
    rig.board()
    assert next(rig.client.jobs()).state == "queued"
    page.faults[:] = [fault for fault in page.faults if "422" not in fault]


def test_a_jobs_page_says_that_its_leader_lost_and_how_to_use_its_bundle(page, rig):
    board, job = rig.board(), rig.submit(9)
    board.relative = lambda order: 0.9
    rig.work(board, stages=4)
    page.goto(f"{rig.stack.url}/jobs/{job.id[:8]}")
    expect(page.locator(".stat").first).to_contain_text("1.11×unconfirmed")
    board.relative = lambda order: 1.25
    rig.work(board)
    expect(page.get_by_text("led the search at 1.11×")).to_contain_text(
        "where it ran at 0.80×. The result is the default"
    )
    expect(page.get_by_role("link", name=job.id[:8])).to_have_attribute("href", f"/jobs/{job.id}")
    command, python = card(page, "Use it").locator("pre").all_inner_texts()
    assert python.endswith("out = kernel(x=x, offsets=offsets)")
    assert rig.http.get(command.split()[-1]).content == saved(page, "Download bundle").read_bytes()
