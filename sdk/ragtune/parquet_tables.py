"""The columns of a Parquet file, nested ones included."""

from __future__ import annotations

import contextlib
import importlib
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from ragtune.errors import InputError
from ragtune.json_tables import FieldPath, value_at

_ROWS_AT_ONCE = 1 << 13


class ParquetTable:
    def __init__(self, file: Any) -> None:
        self._file = file
        self.rows: int = file.metadata.num_rows
        self.types = dict(_types(field for field in file.schema_arrow if not field.name.startswith("__index_")))
        """Arrow's name for the type of each column."""

    def values(self, path: FieldPath) -> Iterator[Any]:
        batches = self._file.iter_batches(_ROWS_AT_ONCE, columns=[path[0]])
        for value in itertools.chain.from_iterable(batch.column(0).to_pylist() for batch in batches):
            yield value_at(value, path[1:]) if path[1:] else value


@contextlib.contextmanager
def open_parquet(data: bytes, name: str) -> Iterator[ParquetTable]:
    """Damage that is met inside the block becomes an InputError too."""
    try:
        parquet = importlib.import_module("pyarrow.parquet")
    except ImportError:
        raise InputError(f"{name} is a Parquet file: run `pip install pyarrow` to read it") from None
    try:
        yield ParquetTable(parquet.ParquetFile(io.BytesIO(data)))
    except InputError:
        raise
    except Exception as error:  # Arrow has a kind of error for each way that a file can be damaged.
        raise InputError(f"{name} is not a readable Parquet file: {error}") from None


def _types(fields: Iterable[Any], above: FieldPath = ()) -> Iterator[tuple[FieldPath, str]]:
    for field in fields:
        path, kind = (*above, field.name), str(field.type)
        yield from _types(field.type, path) if kind.startswith("struct") else [(path, kind)]
