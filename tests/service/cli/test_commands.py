"""Commands that need no board."""

import json
import socket

import pytest
from click.testing import CliRunner

import ragtune
from service.cli import COMMANDS, main

OPERATOR = {"kind": "attention", "heads": 2, "head_dim": 8}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAGTUNE_CA_FILE", "")  # So that what --ca-file sets is undone.
    (tmp_path / "bare.json").write_text(json.dumps({"operator": OPERATOR}), "utf-8-sig")
    (tmp_path / "whole.json").write_text(
        json.dumps({"operator": OPERATOR, "shapes": {"batch_size": 4, "lengths": [9]}})
    )
    (tmp_path / "operator.json").write_text(json.dumps(OPERATOR))
    (tmp_path / "table.csv").write_text("in,out\n2,1\n6,1\n")
    return lambda line: CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_help_lists_every_command(run):
    assert {line.split()[0] for line in run("--help").stdout.partition("Commands:\n")[2].splitlines()} >= set(COMMANDS)


@pytest.mark.parametrize(
    ("line", "shapes"),
    [
        ("whole.json", {"batch_size": 4, "lengths": [9]}),
        ("whole.json --batch-size 1,8", {"batch_size": [1, 8], "lengths": [9]}),
        ("whole.json --lengths table.csv --column IN", {"batch_size": 32, "lengths": [2, 6]}),
        (
            "bare.json --lengths table.csv --column offsets=in --batch-size 1:9,8:1",
            {"batch_size": {1: 9, 8: 1}, "lengths": [2, 6]},
        ),
    ],
)
def test_hash_combines_the_file_and_the_options(run, line, shapes):
    assert run(f"hash {line}").stdout == ragtune.Workload(operator=OPERATOR, shapes=shapes).hash + "\n"


def test_lengths_gives_the_range_and_the_waste(run):
    summary = json.loads(run("lengths table.csv --column in --batch-size 2 --json").stdout)
    assert summary == {"count": 2, "min": 2, "mean": 4, "median": 2, "max": 6, "padding_waste": pytest.approx(0.2)}
    assert "would waste 20.0%" in run("lengths table.csv --column in --batch-size 2").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hash none.json", "cannot read none.json"),
        ("hash table.csv", "not valid JSON"),
        ("hash bare.json", "give --lengths"),
        ("hash bare.json --lengths table.csv", "choose with --column from in, out"),
        ("hash operator.json", 'an operator alone: a workload holds it as {"operator"'),
        ("hash operator.json --lengths table.csv --column in", "an operator alone"),
        ("hash whole.json --batch-size many", "--batch-size takes"),
        ("hash whole.json --column in", "none was given"),
        ("lengths table.csv --column in --batch-size 0", "a batch size must be"),
        ("tune whole.json --trials -1", "--trials"),
        ("tune whole.json --fix unroll", "KNOB=VALUE"),
        ("tune whole.json --out nowhere/a.ragtune", "cannot write nowhere"),
        ("tune whole.json --out ./whole.json", "--out would overwrite whole.json"),
        ("model any --texts table.csv --out table.csv", "--out would overwrite table.csv"),
        ("tune whole.json --schedule bare.json --out bare.json", "--out would overwrite bare.json"),
        ("drift any --lengths table.csv --retune --out table.csv", "--out would overwrite table.csv"),
        ("best abc --server localhost", "must be a URL"),
        ("best a/b", "not a job's id or a workload's hash"),
        ("best abc", "there is no workload 'abc'"),
        ("worker", "--server"),
        ("tune whole.json --priority 101", "--priority"),
        ("token revoke nobody", "there is no token 'nobody'"),
        ("device drain nobody", "there is no board 'nobody'"),
        ("serve --tls-key table.csv", "needs --tls-cert"),
        ("jobs --server https://127.0.0.1:1 --ca-file table.csv", "as a CA's PEM certificate"),
    ],
)
def test_bad_input_is_named_and_exits_with_2(run, line, message):
    result = run(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_serve_refuses_a_port_in_use(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --port" in cli.run("serve", "--port", taken.getsockname()[1], status=1).stderr


def test_a_service_that_is_away_is_a_failure_with_advice(run):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        result = run(f"jobs --server http://127.0.0.1:{silent.getsockname()[1]}")
    assert (result.exit_code, "is `ragtune serve` running" in result.stderr) == (1, True)
