"""Pages that stay open while other people work."""

import shlex

import model_jobs as models
import pytest
from pages import button, card, confirm, forgive, saved
from playwright.sync_api import expect


@pytest.fixture
def stack_urls():
    return {}


@pytest.mark.parametrize("action", ["Pin", "Roll back"])
def test_a_workloads_page_follows_others_and_acts_only_on_what_it_showed(page, rig, action):
    job = rig.tune(rig.board(), 12)

    def promote(trial):
        body = {"trial": trial.id, "note": f"trial {trial.number} by another"}
        rig.http.post(f"/v1/workloads/{job.workload_hash}/promote", json=body).raise_for_status()

    first, second = sorted(job.trials(), key=lambda trial: trial.seconds)[-2:]
    page.goto(f"{rig.stack.url}/workloads/{job.workload_hash[:8]}")
    page.wait_for_url(f"**/{job.workload_hash}")
    promote(first)
    expect(card(page, "Record of changes")).to_contain_text("by another")
    button(page, action).click()
    promote(second)
    button(page.get_by_role("dialog"), action).click()
    expect(page.get_by_role("dialog")).to_contain_text("has changed meanwhile")
    best = rig.client.best(job.workload_hash)
    assert (best.trial_id, best.pinned) == (second.id, False)
    button(page, "Back").click()
    expect(card(page, "Record of changes")).to_contain_text(f"trial {second.number} by another")
    confirm(page, action)
    assert rig.client.best(job.workload_hash).trial_id == (second if action == "Pin" else first).id
    forgive(page, "409")


def test_a_token_that_is_revoked_is_explained_and_the_boards_command_works(page, rig, cli):
    admin = rig.token("admin", "operator")
    page.goto(f"{rig.stack.url}/devices")
    page.get_by_label("Token").fill(admin)
    page.keyboard.press("Enter")
    command = card(page, "Attach a board").locator("pre").first.inner_text()
    assert cli.run(*shlex.split(command.replace("ADMIN_TOKEN", admin))[1:]).stdout.strip()
    rig.client.revoke_token(rig.client.tokens()[0].id)
    expect(page.get_by_role("alert")).to_contain_text("has been revoked")
    forgive(page, "401")


def test_history_says_what_it_deletes_and_what_it_skips(page, rig):
    job, running = rig.tune(rig.board(), 6), rig.submit(devices="absent")
    models.upload(rig, "myModel")
    page.goto(f"{rig.stack.url}/history")
    export = saved(page, "Export history")
    page.get_by_label("days ago").fill("0")
    button(page, "Preview").click()
    expect(card(page, "Prune")).to_contain_text("myModel")
    expect(card(page, "Prune").get_by_role("link")).to_have_attribute("href", f"/jobs/{job.id}")
    running.cancel()
    button(page, "Prune").click()
    button(page.get_by_role("dialog"), "Prune").click()
    expect(page.get_by_role("dialog")).to_contain_text("which the preview did not show")
    button(page, "Back").click()
    button(page, "Preview").click()
    expect(card(page, "Prune").get_by_role("link")).to_have_count(0)
    confirm(page, "Prune")
    page.get_by_label("History file").set_input_files(export)
    button(page, "Import").click()
    expect(card(page, "Import").get_by_role("status")).to_contain_text("Nothing was added. Skipped")
    forgive(page, "409")


def test_a_job_s_result_shows_while_its_charts_are_on_their_way(page, rig):
    job, held = rig.tune(rig.board(), 2), []
    page.route("**/v1/dashboard/jobs/*", lambda route: held.append(route), times=1)
    with page.expect_request("**/v1/dashboard/jobs/*"):
        page.goto(f"{rig.stack.url}/jobs/{job.id}")
    expect(page.get_by_text("confirmed on held-out batches")).to_be_visible()
    expect(page.get_by_role("status")).to_have_text("Loading…")
    held[0].continue_()
    expect(card(page, "Best so far")).to_be_visible()
