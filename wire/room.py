"""Telling a full disk from the faults that it causes."""

from __future__ import annotations

import tempfile
from pathlib import Path

from ragtune.errors import RagtuneError

_LEAST_BYTES = 1 << 20


def require_room(folder: Path, setting: str) -> None:
    """It writes, since the free space that a file system reports leaves quotas out. `setting` moves the folder."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_LEAST_BYTES))
    except OSError as error:
        raise RagtuneError(f"cannot write in {folder}: {error.strerror}; free some space, or set {setting}") from None


def require_scratch_room() -> None:
    require_room(Path(tempfile.gettempdir()), "TMPDIR")
