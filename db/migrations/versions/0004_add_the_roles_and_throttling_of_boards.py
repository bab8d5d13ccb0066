"""Add the roles and throttling of boards."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("devices", sa.Column("role", sa.Text(), server_default="both", nullable=False))
    op.add_column("devices", sa.Column("builds_for", sa.JSON(), server_default="[]", nullable=False))
    op.add_column("devices", sa.Column("hardware", sa.Text(), server_default="", nullable=False))
    op.add_column("devices", sa.Column("throttling", sa.Text()))
