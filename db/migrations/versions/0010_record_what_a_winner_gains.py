"""Record what a winner gains."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("compare", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("trials", sa.Column("gains", sa.JSON(none_as_null=True)))
