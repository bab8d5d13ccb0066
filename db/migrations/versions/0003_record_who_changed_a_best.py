"""Record who changed a best, and whether it is pinned."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("bests", sa.Column("actor", sa.Text()))
    op.add_column("bests", sa.Column("note", sa.Text()))
    op.add_column("bests", sa.Column("pinned", sa.Boolean(), server_default=sa.false(), nullable=False))
