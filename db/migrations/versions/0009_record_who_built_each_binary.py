"""Record who built each binary."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_LONG = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "builds",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("device_id", _LONG, nullable=False, autoincrement=False),
        sa.Column("withdrawn", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.PrimaryKeyConstraint("digest", "device_id", name="pk_builds"),
    )
    op.execute(
        "INSERT INTO builds (digest, device_id, withdrawn) "
        "SELECT bundle_digest, builder_id, COUNT(CASE WHEN NOT withdrawn THEN 1 END) = 0 FROM trials "
        "WHERE bundle_digest IS NOT NULL AND builder_id IS NOT NULL GROUP BY bundle_digest, builder_id"
    )
