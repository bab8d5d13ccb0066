"""Add the cost model's versions, devices' measured rates, and jobs that end when no gain is left."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_LONG = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "cost_models",
        sa.Column("backend", sa.Text(), nullable=False),
        sa.Column("version", _LONG, autoincrement=False, nullable=False),
        sa.Column("lineage", sa.Text(), nullable=False),
        sa.Column("promoted", sa.Boolean(), nullable=False),
        sa.Column("retired", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("trials", _LONG, nullable=False),
        sa.Column("trials_done", _LONG, nullable=False),
        sa.Column("last_trial_id", _LONG, nullable=False),
        sa.Column("withdrawn_trials", _LONG, nullable=False),
        sa.Column("workloads", sa.JSON(), nullable=False),
        sa.Column("scores", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("model", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("backend", "version", name="pk_cost_models"),
    )
    op.create_table(
        "device_rates",
        sa.Column("device_class", sa.Text(), nullable=False),
        sa.Column("multiply_adds", sa.Double(), nullable=False),
        sa.Column("read_bytes", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("device_class", name="pk_device_rates"),
    )
    op.add_column("jobs", sa.Column("until_no_gain", sa.Boolean(), server_default=sa.false(), nullable=False))
