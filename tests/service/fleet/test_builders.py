"""Boards that only measure, the workers that build for them, and boards whose times are not real."""

import httpx
import pytest
from stacks import fleet_in_full

from wire import broker
from wire.messages import THROTTLING_HEADER

pytestmark = fleet_in_full


def small_board(rig):
    return rig.board("pi", "cortex-a76", arch="aarch64", role="measure")


def builder(rig, name="big", **facts):
    return rig.board(name, **{"role": "build", "builds_for": ["x86_64", "aarch64"], **facts})


def test_a_builder_builds_every_round_and_the_board_times_it(rig, monkeypatch):
    pi, job = small_board(rig), rig.submit(6)
    rig.step()
    assert pi.claim() is None
    assert builder(rig, "no cross compiler", builds_for=["x86_64"]).claim() is None
    assert "can build for aarch64" in job.refresh().waiting_for

    big, woken = builder(rig), []
    rig.service.flush()
    monkeypatch.setattr(rig.service._sender, "send", lambda queue, *_: woken.append(queue))
    first = big.claim()
    assert (first.stage, first.target) == ("build", pi.target)
    reports = [big.report_on(first, order) for order in first.trials]
    assert big.call(first, "release?go_on=true", json=reports).json() is None
    rig.service.flush()
    assert woken == [pi.welcome["queue"]]
    assert big.claim() is None

    rig.work(big, pi)
    rig.service.flush()
    assert big.welcome["queue"] == broker.board_queue("builder") in woken
    assert job.refresh().state == "succeeded"
    assert {(trial.device, trial.device_class) for trial in job.trials()} == {("pi", "cortex-a76-neon")}


def test_a_board_builds_only_for_those_that_do_not_build(rig):
    helper, able, pi = builder(rig, role="both"), rig.board("able", "cortex-a76", arch="aarch64"), small_board(rig)
    rig.submit(0, devices=["able"])
    rig.step()
    assert helper.claim() is None
    rig.work(able)
    job = rig.submit(0, devices=["pi"])
    rig.work(helper, pi)
    assert job.refresh().results[0].device == "pi"


def test_a_worker_that_only_builds_is_no_board(rig):
    big, unnamed, named = builder(rig), rig.submit(0), rig.submit(0, devices=["big"])
    rig.step()
    assert big.claim() is None
    assert unnamed.refresh().waiting_for == "a board to attach"
    assert "only builds" in named.refresh().waiting_for
    rig.work(big, rig.board("alike"))
    assert unnamed.refresh().results[0].device == "alike"


def test_a_builder_that_fails_or_falls_silent_is_replaced(rig):
    pi, broken, silent, sound = small_board(rig), builder(rig, "broken"), builder(rig, "silent"), builder(rig)
    job = rig.submit(0)
    rig.step()
    broken.call(broken.claim(), "refuse", json={"reason": "no disk", "bad_input": False}).raise_for_status()
    assert broken.claim() is None
    assert silent.claim()
    rig.lapse()
    rig.work(sound, pi)
    assert job.refresh().state == "succeeded"


def test_emulated_times_stay_apart_from_measured_ones(rig):
    emulated = rig.board("qemu", "emulated cortex-a76", arch="aarch64", timing="emulated")
    real = rig.board("pi", "cortex-a76", arch="aarch64")
    emulated.slowness = 1e-3
    job = rig.tune(emulated, devices=["qemu"])
    assert rig.client.best(job.workload_hash, device="pi").seconds is None

    unnamed = rig.submit(0)
    rig.step()
    assert emulated.claim() is None
    rig.work(real)
    assert [result.timing for result in unnamed.refresh().results] == ["measured"]

    for name, model, message in [("qemu 2", "cortex-a76", "that word"), ("pi", "emulated cortex-a76", "are measured")]:
        with pytest.raises(httpx.HTTPStatusError) as refusal:
            rig.board(name, model, arch="aarch64", timing="emulated")
        assert message in refusal.value.response.text


def test_throttling_shows_for_as_long_as_the_board_tells_of_it(rig):
    pi = small_board(rig)
    for reason in ("it is too hot", None):
        rig.http.post(f"{pi.path}/heartbeat", headers={THROTTLING_HEADER: reason} if reason else {}).raise_for_status()
        assert rig.client.devices()[0].throttling == reason
