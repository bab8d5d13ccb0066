"""Add labels, and put all jobs' changes of state in one order."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

_LONG = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "labels",
        sa.Column("job_number", _LONG, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["job_number"], ["jobs.number"], name="fk_labels_job_number"),
        sa.PrimaryKeyConstraint("job_number", "key", name="pk_labels"),
    )
    op.create_index("ix_labels_key_value_job_number", "labels", ["key", "value", "job_number"])
    op.create_index("ix_workloads_created_at_hash", "workloads", ["created_at", "hash"])
    op.add_column("events", sa.Column("position", _LONG))
    # The running maximum keeps each job's own order, even if the clock was once set back.
    op.execute(
        "UPDATE events SET position = ranked.place FROM ("
        "SELECT job_id, number, ROW_NUMBER() OVER (ORDER BY moment, job_id, number) AS place FROM ("
        "SELECT job_id, number, MAX(created_at) OVER (PARTITION BY job_id ORDER BY number) AS moment "
        "FROM events WHERE kind = 'state') AS changes"
        ") AS ranked WHERE events.job_id = ranked.job_id AND events.number = ranked.number"
    )
    op.create_index("ix_events_position", "events", ["position"], unique=True)
