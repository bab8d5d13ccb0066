"""A server that follows a real service, with real boards, while clients keep it busy."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hosting import hosted
from models import write_model

import ragtune

TEXTS = ["the cat sat", "on a mat, and then on another", "a"]


@contextlib.contextmanager
def traffic(host, expected):
    stop = threading.Event()

    def ask():
        count = 0
        while not stop.wait(0.01):
            np.testing.assert_allclose(host.post("/embed", inputs=TEXTS), expected, atol=1e-4)
            count += len(TEXTS)
        return count

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(ask) for _ in range(3)]
        try:
            yield
        finally:
            stop.set()
    assert sum(client.result() for client in clients) == sum(host.http.get("/lengths").json()["histogram"].values()) > 0


def mapped_bundles(host):
    return {each.path for each in psutil.Process(host.process.pid).memory_maps() if ".ragtune" in each.path}


@pytest.mark.full
def test_it_follows_promotions_and_rollbacks_of_its_own_model_alone(cli, until):
    service, url = cli.serve()

    def tune(model, lengths, *options):
        given = ("--lengths", cli.write("lengths.txt", lengths), "--batch-size", 2, "--server", url)
        return cli.json("model", model, *given, *options)

    def following(host):
        return host.http.get("/info").json()["following"]

    def wait_until_served(host, workload):
        with ragtune.Client(url) as client:
            trial = client.best(workload).trial_id
        until(lambda: following(host)["trial_id"] == trial)
        return trial

    mine, other = (write_model(cli.folder / name, layers=1, seed=seed) for seed, name in enumerate(("mine", "other")))
    workload = tune(mine, "3\n12\n", "--trials", 0, "--out", "first.ragtune")["workload_hash"]
    cli.run("pin", workload, "--server", url)
    second = tune(mine, "3\n12\n", "--trials", 0, "--fix", "tile_rows=2")
    foreign = tune(other, "3\n12\n", "--trials", 0)["workload_hash"]
    bundle, options = cli.folder / "first.ragtune", ("--server", url, "--poll-seconds", 0.05)
    expected = ragtune.load(bundle).embed(TEXTS)

    with hosted(bundle, *options, "--workload", foreign) as host, traffic(host, expected):
        assert "is of another model" in until(lambda: following(host)["error"])
        until(lambda: host.metric("follow_failures_total") > 2 and host.metric("batch_tokens_count"))
        assert host.metric("swaps_total") == 0

    with hosted(bundle, *options) as host, traffic(host, expected):
        first = wait_until_served(host, workload)
        assert host.metric("swaps_total") == 0
        cli.run("unpin", workload, "--server", url)
        cli.run("promote", workload, "--job", second["id"], "--server", url)
        assert wait_until_served(host, workload) != first
        cli.run("rollback", workload, "--server", url)
        assert wait_until_served(host, workload) == first
        assert host.metric("swaps_total") == 2
        until(lambda: len(mapped_bundles(host)) <= 1)

        cli.write("seen.json", host.http.get("/lengths").text)
        drift = cli.json(
            "drift",
            bundle,
            "--lengths",
            "seen.json",
            "--probe",
            0,
            "--retune",
            "--trials",
            0,
            "--out",
            "new.ragtune",
            "--server",
            url,
        )
        assert drift["drifted"]
        with hosted(bundle, *options, "--workload", drift["workload_hash"]) as retuned:
            wait_until_served(retuned, drift["workload_hash"])
            assert retuned.http.get("/info").json()["workload_hash"] == drift["workload_hash"]

        service.terminate()
        cli.finish(service)
        assert "cannot reach" in until(lambda: following(host)["error"])
