"""Add tokens, the health of boards, and withdrawn results."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

LONG = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "tokens",
        sa.Column("id", LONG, nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("created_by", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("revoked_at", sa.Double()),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_tokens")),
        sa.UniqueConstraint("digest", name=op.f("uq_tokens_digest")),
    )
    op.create_table(
        "control_timings",
        sa.Column("id", LONG, nullable=False),
        sa.Column("device_id", LONG, nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("drift", sa.Double()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"], name=op.f("fk_control_timings_device_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_control_timings")),
    )
    op.create_index("ix_control_timings_device_id_subject_id", "control_timings", ["device_id", "subject", "id"])
    op.create_index("ix_control_timings_device_id_id", "control_timings", ["device_id", "id"])

    # No new column has a foreign key, for which SQLite would have to copy the whole table.
    op.add_column("devices", sa.Column("token_id", LONG))
    op.add_column("devices", sa.Column("hold", sa.Text()))
    op.add_column("devices", sa.Column("hold_reason", sa.Text()))
    op.add_column("devices", sa.Column("held_at", sa.Double()))
    op.add_column("devices", sa.Column("load", sa.Double(), nullable=False, server_default="0"))
    op.add_column("devices", sa.Column("failures", LONG, nullable=False, server_default="0"))
    op.add_column("devices", sa.Column("failed_round_id", LONG))
    op.add_column("devices", sa.Column("control_drift", sa.Double()))
    op.add_column("devices", sa.Column("drifted_rounds", LONG, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("submitted_by", sa.Text()))
    op.add_column("rounds", sa.Column("shunned_id", LONG))
    op.add_column("trials", sa.Column("builder_id", LONG))
    op.create_index("ix_trials_builder_id", "trials", ["builder_id"])
    for table in ("trials", "bests"):
        op.add_column(table, sa.Column("withdrawn", sa.Boolean(), nullable=False, server_default=sa.false()))
