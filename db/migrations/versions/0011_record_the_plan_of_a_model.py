"""Record the plan of a model."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("tasks", sa.Column("plan", sa.JSON(none_as_null=True)))
