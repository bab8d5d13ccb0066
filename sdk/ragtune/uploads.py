"""A model as the body of a request."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ragtune.errors import InputError
from ragtune.files import FilePath
from ragtune.limits import MAX_MODEL_BYTES

_CHUNK_BYTES = 1 << 20
_OTHER_FRAMEWORKS = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".ragtune")


class Chunks:
    """A body that starts again each time that it is sent."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        while chunk := self._file.read(_CHUNK_BYTES):
            yield chunk


@contextmanager
def open_upload(model: FilePath | bytes) -> Iterator[io.BufferedIOBase]:
    if not isinstance(model, str | os.PathLike | bytes):
        raise InputError(f"a model is a path or bytes, not {type(model).__name__}")
    with ExitStack() as cleanup:
        file: io.BufferedIOBase
        try:
            if isinstance(model, bytes):
                file = io.BytesIO(model)
            elif Path(model).is_dir():
                file = cleanup.enter_context(tempfile.TemporaryFile())
                _zip_folder(Path(model), file)
            else:
                file = cleanup.enter_context(Path(model).open("rb"))
        except OSError as error:
            hint = "; `ragtune model` fetches Hugging Face names" if isinstance(error, FileNotFoundError) else ""
            raise InputError(f"cannot read {error.filename or model!s}: {error.strerror}{hint}") from None
        _check_size(file.seek(0, os.SEEK_END))
        file.seek(0)
        yield file


def _zip_folder(folder: Path, file: io.BufferedIOBase) -> None:
    """The same files give the same bytes. Hidden files stay behind, and so do other forms of safetensors' weights."""
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    names = sorted(name for name in found if not any(part.startswith(".") for part in name.parts))
    if any(name.suffix == ".safetensors" for name in names):
        names = [name for name in names if name.suffix not in (*_OTHER_FRAMEWORKS, ".onnx")]
    _check_size(sum((folder / name).stat().st_size for name in names))
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            entry = zipfile.ZipInfo(name.as_posix())
            entry.file_size = (folder / name).stat().st_size  # Past 2 GiB, its header takes another form.
            with (folder / name).open("rb") as source, archive.open(entry, "w") as member:
                shutil.copyfileobj(source, member)


def _check_size(size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise InputError(f"the model has {size >> 20:,} MiB, and the limit is {MAX_MODEL_BYTES >> 20:,} MiB")
