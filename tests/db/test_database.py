import subprocess
import sys

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import insert, text

from db import events, jobs, migrations
from db.engine import Database
from db.models import Base, Blob, Device, Job
from ragtune import RagtuneError

COUNTER = """
import sys
from db import blobs, migrations
from db.engine import Database
from db.models import Blob

database = Database(sys.argv[1])
migrations.upgrade(database)
for _ in range(100):
    with database.write() as session:
        session.get_one(Blob, blobs.put(session, b""), with_for_update={"key_share": True}).size += 1
"""


@pytest.fixture
def database(tmp_path, stack_urls):
    database = Database(stack_urls.get("database_url", f"sqlite:///{tmp_path}/test.db"))
    yield database
    database.close()


def test_the_migrations_give_the_tables_of_the_models(database):
    migrations.upgrade(database)
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_processes_that_start_and_write_at_once_lose_nothing(database):
    url = database.engine.url.render_as_string(hide_password=False)
    processes = [subprocess.Popen([sys.executable, "-c", COUNTER, url]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    with database.read() as session:
        assert session.query(Blob).one().size == 300


def test_a_database_from_a_later_release_is_left_alone(database):
    migrations.upgrade(database)
    with database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(RagtuneError, match="later release"):
        migrations.upgrade(database)


def test_rows_of_the_first_revision_are_whole_after_an_upgrade(database):
    with database.writer.begin() as connection:
        command.upgrade(migrations.alembic_config(connection), "0001")
        values = "1, 'old', 'cpu', 'alpha', '{}', 4, 1024, 'measured', '0.1.0', 'offline', 5, 5"
        connection.execute(text(f"INSERT INTO devices VALUES ({values})"))
    migrations.upgrade(database)
    with database.read() as session:
        device = session.query(Device).one()
        assert (device.name, device.cpus, device.hold, device.failures, device.load) == ("old", 4, None, 0, 0)


def test_jobs_from_before_labels_have_none_and_their_changes_of_state_are_put_in_order(database):
    with database.writer.begin() as connection:
        command.upgrade(migrations.alembic_config(connection), "0011")
        connection.execute(text("INSERT INTO workloads VALUES ('w', 'o', 'linear', '{}', '[]', 1, '{}')"))
        common = {"request_digest": "", "workload_hash": "w", "devices": [], "threads": 1, "strategy": "model"}
        connection.execute(
            insert(Job), [common | {"id": name, "seed": 0, "fix": {}, "event_count": 4} for name in "ab"]
        )
        # The clock was set back before job a's last event.
        rows = [("a", 1, "state", 10), ("b", 1, "state", 11), ("a", 2, "trial", 12), ("a", 3, "state", 13)]
        for row in [*rows, ("a", 4, "state", 5), ("b", 2, "state", 14)]:
            connection.execute(text("INSERT INTO events VALUES ('{}', {}, '{}', '{{}}', {})".format(*row)))
    migrations.upgrade(database)
    with database.write() as session:
        job = jobs.lock(session, "b")
        assert job.labels == {}
        jobs.set_labels(job, {"team": "search"})
        events.add_change(session, job)
    with database.read() as session:
        found = [(one.position, job.id, one.number) for one, job in events.changes_after(session, 0, (), 100)]
        assert found == [(1, "a", 1), (2, "b", 1), (3, "a", 3), (4, "a", 4), (5, "b", 2), (6, "b", 5)]
        assert [job.id for job in jobs.page(session, None, 10, labels=[("team", "search")])] == ["b"]
