"""Attaching, tokens and the doctor, through the real command."""

import json
import os

import pytest

import ragtune
from benchmarks.fleet.servers import Redis, free_port

WORKLOAD = {"operator": {"kind": "linear", "in_features": 8, "out_features": 16}, "shapes": {"lengths": [3, 9]}}


def checks_of(done):
    return {check["name"]: check for check in json.loads(done.stdout)["checks"]}


@pytest.mark.full
def test_boards_attach_over_tls_with_a_private_ca_and_are_woken_through_redis(cli, certificates, until):
    admin, device = (
        cli.run("token", "create", "--role", role, "--name", role).stdout.strip() for role in ("admin", "device")
    )
    with Redis((certificates.both, certificates.ca)) as redis:
        # Heartbeats, which tell of work too, are so rare here that only a message can start the job in time.
        settings = {
            "RAGTUNE_BROKER_URL": redis.url,
            "RAGTUNE_CA_FILE": str(certificates.ca),
            "RAGTUNE_LEASE_SECONDS": "3600",
        }
        _, url = cli.serve("--no-worker", "--tls-cert", certificates.cert, "--tls-key", certificates.key, **settings)
        for ca_file in (None, certificates.other_ca):
            with (
                ragtune.Client(url, admin, ca_file=ca_file) as stranger,
                pytest.raises(ragtune.ServiceError, match="--ca-file"),
            ):
                stranger.devices()
        attach = "worker", "--server", url, "--ca-file", certificates.ca
        assert "needs a token" in cli.run(*attach, status=1).stderr
        cpus = sorted(os.sched_getaffinity(0))[:2]
        host = cli.start(
            *attach, "--token", device, "--name", "box", *(f"--cores={cpu}" for cpu in cpus), RAGTUNE_LOG_FORMAT="json"
        )
        with ragtune.Client(url, admin, ca_file=certificates.ca) as client:
            until(lambda: len(client.devices()) == len(cpus))
            assert {(board.name, board.cpus) for board in client.devices()} == {(f"box-cpu{cpu}", 1) for cpu in cpus}
            assert client.submit(WORKLOAD, trials=2, strategy="random").wait(300).state == "succeeded"
            with redis.client() as broker:
                until(lambda: sum(one["user"] != "default" for one in broker.client_list()) >= len(cpus))
                redis.crash()
                redis.start()
            assert client.submit(WORKLOAD, trials=1, strategy="random").wait(300).state == "succeeded"
            host.terminate()
            records = [json.loads(line) for line in cli.finish(host).stderr.splitlines()]
            assert any({"time", "level", "message", "round", "device"} <= record.keys() for record in records)
            assert {board.state for board in client.devices()} == {"offline"}


def test_redis_is_not_trusted_without_its_ca(cli, certificates):
    with Redis((certificates.both, certificates.ca)) as redis:
        refused = cli.run(
            "doctor", "--json", status=1, RAGTUNE_BROKER_URL=redis.url, RAGTUNE_CA_FILE=str(certificates.other_ca)
        )
    assert "certificate verify failed" in checks_of(refused)["broker"]["detail"]


@pytest.mark.full
def test_a_stack_with_tokens_keeps_its_own_board_and_a_revoked_worker_ends(cli, until):
    token = cli.json("token", "create", "--role", "device", "--name", "lab")["token"]
    _, url = cli.serve(RAGTUNE_LEASE_SECONDS="5")
    worker = cli.start("worker", "--server", url, "--token", token)
    until(lambda: len(cli.json("devices")) == 2)
    checks = checks_of(cli.run("doctor", "--json", "--server", url, "--token", token))
    assert [checks[name]["status"] for name in ("compiler", "service", "token")] == ["ok"] * 3
    assert "is revoked" in cli.run("token", "revoke", "lab").stdout
    assert "has been revoked" in cli.finish(worker, status=1).stderr
    assert sorted(board["state"] for board in cli.json("devices")) == ["online", "revoked"]


@pytest.mark.full
def test_the_doctor_names_each_fault_and_shows_no_password(cli, redis_server):
    away = f"postgresql://ragtune:hunter2@127.0.0.1:{free_port()}/ragtune"
    done = cli.run("doctor", "--json", status=1, RAGTUNE_DATABASE_URL=away, RAGTUNE_BROKER_URL=redis_server.url)
    assert [checks_of(done)[name]["status"] for name in ("compiler", "database", "broker")] == ["ok", "failed", "ok"]
    for printed in (done.stdout, cli.run("search", status=1, RAGTUNE_DATABASE_URL=away).stderr):
        assert ("refused" in printed, "hunter2" in printed) == (True, False)
