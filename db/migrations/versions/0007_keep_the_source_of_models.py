"""Keep the source of models."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("uploads", sa.Column("source", sa.JSON(), server_default="[]", nullable=False))
