"""Writing an export's files, over an earlier export's but never over a user's."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ragtune.errors import InputError
from ragtune.files import replacing
from ragtune.integrations.c.weights import TITLE

HEADER, LIBRARY, WEIGHTS = "ragtune_bundle.h", "libragtune_bundle.so", "weights"
EXAMPLE, MAKEFILE = "example.c", "Makefile"
LIBRARY_MARK = "This library was written by `ragtune export`."
Pieces = Iterable[bytes]


def signed(text: str, comment: str) -> Pieces:
    """With a first line by which a later export can tell that it is unchanged. `comment` has a place for the words."""
    return [f"{comment.format(_signature(text.encode()))}\n{text}".encode()]


def _signature(content: bytes) -> str:
    digest = hashlib.sha256(content).hexdigest()[:16]
    return f"Written by `ragtune export`, which replaces it only while it is unchanged: {digest}"


def _is_exported(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if path.name == WEIGHTS:
            return content[: len(TITLE)] == TITLE.encode()
        if path.name == LIBRARY:
            return content.find(LIBRARY_MARK.encode()) >= 0
        first_line = content.readline()
        return _signature(content.read()).encode() in first_line


def write_export(folder: Path, files: Mapping[str, Pieces]) -> list[Path]:
    """Every file is written whole before any takes its place."""
    paths = [folder / name for name in files]
    try:
        if own := [path.name for path in paths if os.path.lexists(path) and not _is_exported(path)]:
            raise InputError(
                f"{folder} holds your own {', '.join(own)}, which no export wrote as it is now, so nothing was "
                "written: move it away, or export to another folder"
            )
        has_stale_weights = WEIGHTS not in files and _is_exported(folder / WEIGHTS)
        with contextlib.ExitStack() as undo:
            for missing in reversed([each for each in (folder, *folder.parents) if not each.is_dir()]):
                missing.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, missing)
            _write_all(folder, files)
            undo.pop_all()
        if has_stale_weights:
            (folder / WEIGHTS).unlink()
    except FileExistsError as error:
        raise InputError(f"cannot export to {folder}: {error.filename} is not a folder") from None
    except OSError as error:
        raise InputError(f"cannot export to {folder}: {error.strerror}") from None
    return paths


def _write_all(folder: Path, files: Mapping[str, Pieces]) -> None:
    with contextlib.ExitStack() as replacements:
        for name, pieces in files.items():
            scratch = replacements.enter_context(replacing(folder / name))
            scratch.touch(0o777 if name == LIBRARY else 0o666)
            with scratch.open("wb") as file:
                file.writelines(pieces)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
