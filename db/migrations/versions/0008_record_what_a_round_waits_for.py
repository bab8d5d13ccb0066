"""Record what a round waits for."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("rounds", sa.Column("waiting_for", sa.Text(), nullable=True))
