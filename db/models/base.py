"""What every table shares."""

from __future__ import annotations

from typing import Any, ClassVar

from sqlalchemy import JSON, BigInteger, Double, Integer, LargeBinary, MetaData, Text
from sqlalchemy.orm import DeclarativeBase

Json = dict[str, Any]
_LONG = BigInteger().with_variant(Integer, "sqlite")  # SQLite numbers rows only in a column of type INTEGER.
NEVER_REUSE_IDS = {"sqlite_autoincrement": True}


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        int: _LONG,
        float: Double,
        str: Text,
        bytes: LargeBinary,
        Json: JSON(none_as_null=True),
        list[str]: JSON,
        list[float]: JSON,
    }
