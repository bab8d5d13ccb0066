"""The embedded stack when things go wrong: nothing stored is lost, nothing is left running, and the message helps."""

import json
import os
import random
import resource
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress

import psutil
import pytest

import ragtune
from measure import cores

OPERATOR = {"kind": "linear", "in_features": 24, "out_features": 40}
WORKLOAD = {"operator": OPERATOR, "shapes": {"batch_size": 4, "lengths": [0, 3, 17, 30]}}
ENDLESS = ("--seconds", 3000, "--strategy", "random")


def tune(cli, *options, **environment):
    return cli.start("tune", cli.write("w.json", WORKLOAD), *options, **environment)


def query(cli, statement):
    with (
        suppress(sqlite3.OperationalError),
        closing(sqlite3.connect(f"file:{cli.home}/ragtune.db?mode=ro", uri=True)) as db,
    ):
        return [row[0] for row in db.execute(statement)]
    return []


def timed(cli):
    return set(query(cli, "SELECT id FROM trials WHERE role = 'search' AND status = 'ok'"))


def assert_sound(cli, kept):
    """The next command finds every trial, no job that would go on, and a bundle that loads."""
    assert {job["state"] for job in cli.json("jobs")} <= {"succeeded", "cancelled"}
    assert (query(cli, "PRAGMA integrity_check"), kept - timed(cli)) == (["ok"], set())
    cli.run("best", ragtune.Workload.parse(WORKLOAD).hash, "--out", "best.ragtune")
    ragtune.load(cli.folder / "best.ragtune")


def test_without_a_compiler_no_job_is_stored(cli):
    refusal = cli.finish(tune(cli, PATH="/nowhere", CC=""), status=1).stderr
    assert refusal.startswith("Error: linking a kernel needs a C compiler: run `apt install gcc`")
    assert not cli.processes() and not query(cli, "SELECT id FROM jobs")


@pytest.mark.full
def test_a_compiler_that_does_not_work_is_named(cli):
    assert "set CC to a compiler that works" in cli.finish(tune(cli, CC="false"), status=1).stderr
    assert not cli.processes()


def test_a_port_in_use_is_refused_before_anything_starts(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --port" in cli.run("serve", "--port", taken.getsockname()[1], status=1).stderr
    assert not cli.home.exists()


def test_a_damaged_database_is_left_as_it_is(cli):
    cli.home.mkdir()
    (cli.home / "ragtune.db").write_text(damaged := "no database" * 100)
    assert "restore a copy" in cli.run("jobs", status=1).stderr
    assert (cli.home / "ragtune.db").read_text() == damaged


KILLED_MIGRATIONS = """
import itertools, os, signal, sys
import alembic.command
from sqlalchemy import event, inspect
from db import migrations
from db.engine import Database

for last in itertools.count(1, 9):
    database, statements = Database(f"sqlite:///{sys.argv[1]}"), itertools.count(1)
    if not (child := os.fork()):
        die = lambda *_: next(statements) == last and os.kill(os.getpid(), signal.SIGKILL)
        event.listen(database.engine, "after_cursor_execute", die)
        migrations.upgrade(database)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(status, bool(inspect(database.engine).get_table_names()), flush=True)
    database.close()
    if status != -signal.SIGKILL:
        break
"""


@pytest.mark.full
def test_a_killed_migration_leaves_no_part_of_itself(tmp_path):
    *killed, last = subprocess.check_output([sys.executable, "-c", KILLED_MIGRATIONS, tmp_path / "db"]).splitlines()
    assert (set(killed), last) == ({b"-9 False"}, b"0 True")


@pytest.mark.full
def test_a_command_may_be_killed_at_any_moment(cli, until):
    rng, kept = random.Random(1), set()
    moments = [
        lambda: (cli.home / "logs" / "worker.log").exists(),
        lambda: (cli.home / "ragtune.db").exists(),
        lambda: query(cli, "SELECT id FROM jobs"),
        lambda: timed(cli),
        lambda: query(cli, "SELECT id FROM rounds WHERE kind = 'final'"),
        lambda: query(cli, "SELECT id FROM jobs WHERE state = 'succeeded'"),
    ]
    for moment in moments:
        process = tune(cli, "--trials", 2, "--strategy", "random", "--out", "a.ragtune")
        until(moment)
        time.sleep(rng.uniform(0, 0.2))
        kept |= timed(cli)
        process.kill()
        until(lambda: not cli.processes(), 30)
        if (cli.folder / "a.ragtune").exists():
            ragtune.load(cli.folder / "a.ragtune")
    assert_sound(cli, kept)


@pytest.mark.full
def test_a_job_outlives_each_child(cli, until):
    rng = random.Random(2)
    process = tune(cli, "--trials", 10, "--strategy", "random", "--json", RAGTUNE_LEASE_SECONDS="4")
    victims = [("build", "opening"), ("run", "search"), ("service.search_worker", "search"), ("workers", "search")]
    for word, kind in [*victims, ("run", "final")]:
        until(lambda kind=kind: query(cli, f"SELECT id FROM rounds WHERE kind = '{kind}' AND state = 'leased'"))
        time.sleep(rng.uniform(0, 0.3))
        until(lambda word=word: child_with(word, process)).kill()
    job = json.loads(cli.finish(process).stdout)
    assert (job["state"], len(timed(cli)), cli.processes()) == ("succeeded", 10, [])


def child_with(word, process):
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if word in child.cmdline():
                return child
    return None


@pytest.mark.full
def test_a_killed_commands_job_takes_no_time_from_another(cli, until):
    killed = tune(cli, *ENDLESS, RAGTUNE_LEASE_SECONDS="4")
    other = tune(cli, *ENDLESS, "--seed", 1, "--json", RAGTUNE_LEASE_SECONDS="4")
    until(lambda: len(query(cli, "SELECT id FROM jobs WHERE trials_done > 0")) == 2)
    orphans = set(psutil.Process(killed.pid).children(recursive=True))
    killed.kill()
    until(lambda: query(cli, "SELECT state FROM jobs ORDER BY seed") == ["cancelled", "running"])
    kept = timed(cli)
    until(lambda: timed(cli) - kept)
    until(lambda: orphans.isdisjoint(cli.processes()), 30)  # Its board tries for some seconds to hand back a round.
    other.terminate()
    assert json.loads(cli.finish(other).stdout)["results"]
    assert not cli.processes()
    assert_sound(cli, kept)


@pytest.mark.full
def test_a_disk_that_fills_ends_the_command_and_keeps_its_trials(cli, until):
    """A limit on the size of files stands in for the disk, as mounting one takes rights."""
    process = tune(cli, *ENDLESS)
    kept = until(lambda: timed(cli))
    for member in cli.processes():
        with suppress(psutil.NoSuchProcess):
            member.rlimit(resource.RLIMIT_FSIZE, (0, 0))
    assert "free some space, or set RAGTUNE_HOME" in cli.finish(process, status=1).stderr
    assert not cli.processes()
    assert_sound(cli, kept)


@pytest.mark.full
def test_a_job_says_who_has_the_cores_and_goes_on_when_they_are_free(cli):
    process = tune(cli, "--trials", 0)
    with cores.reserve(len(os.sched_getaffinity(0))):
        assert any(f"to get a free core from process {os.getpid()} (" in line for line in process.stderr)
    assert "Tuned after 0 trials" in cli.finish(process).stdout
