"""The server as a process: its start, its queue, its lengths and its end."""

import http.client
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import cpus
import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from graphs import encoder, model_bundle
from hosting import hosted, tiny_bundle

import ragtune
from service.cli import main


@pytest.fixture
def bundle(tmp_path):
    (path := tmp_path / "tiny.ragtune").write_bytes(tiny_bundle())
    return path


def begin(host, body):
    """A request that lacks its last byte."""
    connection = http.client.HTTPConnection(urlsplit(host.url).netloc, timeout=60)
    connection.putrequest("POST", "/embed")
    connection.putheader("Content-Length", len(body))
    connection.endheaders(body[:-1])
    return connection


def is_refusing(host):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(host.url).port)) != 0


def test_a_full_queue_refuses_and_sigterm_answers_what_is_in_it(bundle, until):
    texts = [f"text {number}" for number in range(2000)]
    body = json.dumps({"inputs": texts}).encode()
    with hosted(bundle, "--max-queue", 3) as host:
        leaving, *staying = (begin(host, body) for _ in range(3))
        until(lambda: host.metric("queue") == 3)
        refused = host.http.post("/embed", json={"inputs": "a"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert host.http.get("/health").status_code == 200
        leaving.close()
        until(lambda: host.http.post("/embed", json={"inputs": "a"}).status_code == 200)

        host.process.send_signal(signal.SIGTERM)
        until(lambda: is_refusing(host))
        for connection in staying:
            connection.send(body[-1:])
            np.testing.assert_allclose(
                json.load(connection.getresponse()), ragtune.load(bundle).embed(texts), atol=1e-5
            )
            connection.close()
        assert host.process.wait(60) == 0


@pytest.mark.full
def test_the_work_for_a_client_that_has_left_stops(bundle, until):
    body = json.dumps({"inputs": ["a"] * 20_000}).encode()
    with hosted(bundle, "--max-inputs", 20_000, "--max-batch-tokens", 1) as host:
        with closing(begin(host, body)) as leaving:
            leaving.send(body[-1:])
            until(lambda: host.metric("batch_sequences_sum"))
        until(lambda: host.metric("queue") == 0)
        assert host.metric("batch_sequences_sum") < 15_000 and '499"' in host.http.get("/metrics").text
        assert len(host.post("/embed", inputs="a")) == 1


@pytest.mark.full
def test_clients_that_stall_are_dropped_and_do_not_keep_it_from_ending(bundle, until):
    body = json.dumps({"inputs": ["a"] * 40_000}).encode()

    def never_reading():
        answered, connection = host.metric("request_seconds_count"), begin(host, body)
        connection.send(body[-1:])
        until(lambda: host.metric("request_seconds_count") > answered)
        return connection

    def is_connected(connection):
        port = connection.sock.getsockname()[1]
        return any(port in each.raddr for each in psutil.Process(host.process.pid).net_connections())

    with hosted(bundle, "--max-inputs", 40_000) as host:
        with closing(begin(host, body)) as silent, closing(never_reading()) as deaf:
            assert is_connected(deaf) and silent.getresponse().status == 408
            until(lambda: not is_connected(deaf))
        with closing(never_reading()):
            host.process.send_signal(signal.SIGTERM)
            assert host.process.wait(25) == 0


def test_many_clients_get_their_own_answers_and_the_lengths_are_theirs(bundle, tmp_path):
    texts, model = ["b " * (number % 20) + str(number) for number in range(300)], ragtune.load(bundle)

    def ask(number):
        return host.http.post("/embed", json={"inputs": [texts[number], None] if number % 7 == 0 else texts[number]})

    with hosted(bundle) as host, ThreadPoolExecutor(16) as pool:
        assert host.http.get("/lengths").status_code == 404
        answers = list(pool.map(ask, range(300)))
        (seen := tmp_path / "seen.json").write_bytes(host.http.get("/lengths").content)
        counted = host.metric("batch_sequences_sum"), host.metric("request_seconds_count")
    assert [each.status_code for each in answers] == [200 if number % 7 else 422 for number in range(300)]
    good = [text for number, text in enumerate(texts) if number % 7]
    np.testing.assert_allclose([each.json()[0] for each in answers if each.is_success], model.embed(good), atol=1e-5)
    lengths, counts = np.unique(np.diff(model.codec.texts(good)["offsets"]), return_counts=True)
    assert ragtune.read_lengths(seen)["histogram"] == dict(zip(map(str, lengths), counts, strict=True))
    assert counted == (len(good), 302)


def test_what_cannot_be_served_is_refused_at_the_start(bundle, tmp_path):
    (kernel := tmp_path / "kernel.ragtune").write_bytes(
        cpus.bundle(cpus.operator(kind="attention", heads=1, head_dim=8))
    )
    (mute := tmp_path / "mute.ragtune").write_bytes(model_bundle(encoder()))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, status, cause in [
            ([tmp_path / "absent.ragtune"], 2, "cannot read"),
            ([kernel], 2, "holds one operator, and the server needs a model"),
            ([mute], 2, "no tokenizer"),
            ([bundle, "--api-key", ""], 2, "not empty"),
            ([bundle, "--workload", "a" * 64], 2, "add --server"),
            ([bundle, "--port", 0, "--server", "http://127.0.0.1:1"], 2, "give --workload"),
            ([bundle, "--port", taken.getsockname()[1]], 1, "choose another --port"),
        ]:
            result = CliRunner().invoke(main, ["host", *map(str, arguments)])
            assert result.exit_code == status and cause in result.output, result.output
