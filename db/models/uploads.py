"""Uploaded models, as the importer left them."""

from __future__ import annotations

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from db.clock import Now
from db.models.base import Base, Json


class Upload(Base):
    """Graphs are only added to it."""

    __tablename__ = "uploads"

    digest: Mapped[str] = mapped_column(primary_key=True)
    """SHA-256 of the uploaded file."""
    name: Mapped[str]
    size: Mapped[int]
    uploaded_by: Mapped[str | None]
    created_at: Mapped[float] = mapped_column(default=Now())
    source: Mapped[list[str]] = mapped_column(server_default="[]")
    """The pieces of that file."""
    graphs: Mapped[Json] = mapped_column(deferred=True)
    """By variant: the kernels, the steps that call them, and the pieces of the files that go with them."""


class Piece(Base):
    """An upload needs this blob. Weights are too large for one row, and for one request."""

    __tablename__ = "pieces"

    upload_digest: Mapped[str] = mapped_column(ForeignKey("uploads.digest"), primary_key=True)
    digest: Mapped[str] = mapped_column(ForeignKey("blobs.digest"), primary_key=True, index=True)
