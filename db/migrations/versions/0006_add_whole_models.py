"""Add whole models."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_LONG = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "uploads",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("size", _LONG, nullable=False),
        sa.Column("uploaded_by", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("graphs", sa.JSON(none_as_null=True), nullable=False),
        sa.PrimaryKeyConstraint("digest", name="pk_uploads"),
    )
    op.create_table(
        "pieces",
        sa.Column("upload_digest", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["digest"], ["blobs.digest"], name="fk_pieces_digest"),
        sa.ForeignKeyConstraint(["upload_digest"], ["uploads.digest"], name="fk_pieces_upload_digest"),
        sa.PrimaryKeyConstraint("upload_digest", "digest", name="pk_pieces"),
    )
    op.create_index("ix_pieces_digest", "pieces", ["digest"])
    op.add_column("jobs", sa.Column("note", sa.Text()))
    for name in ("kernel", "calls", "allotted", "most_trials", "stored_trials"):
        op.add_column("tasks", sa.Column(name, _LONG))
    op.add_column("tasks", sa.Column("default_seconds", sa.Double()))
    op.add_column("tasks", sa.Column("knobs", sa.JSON(none_as_null=True)))
    op.add_column("trials", sa.Column("findings", sa.JSON(none_as_null=True)))
