"""A model's files, wherever they are: a folder, a zip or a bare ONNX file."""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeVar

from pydantic import BaseModel, ValidationError

from ragtune.errors import InputError
from ragtune.limits import MAX_UNPACKED_MODEL_BYTES
from ragtune.runtime.arrays import Array
from ragtune.runtime.mapping import map_file, map_member

Settings = TypeVar("Settings", bound=BaseModel)


@dataclass(frozen=True)
class Files:
    """Names are relative, with forward slashes."""

    has: Callable[[str], bool]
    opener: Callable[[str], IO[bytes]]
    listing: Callable[[], list[str]]
    """At least the files at the top and in `onnx/`."""
    mapper: Callable[[str], Array] | None = None
    """For files that are not the system's own."""

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with self._reading(name), self.opener(name) as file:
            yield file

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def map(self, name: str) -> Array:
        """Its bytes, mapped into memory where they can be."""
        if self.mapper:
            with self._reading(name):
                return self.mapper(name)
        with self.open(name) as file:
            return map_file(file)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or "\\" in name or "\0" in name:
            raise InputError(f"the model names the file {name!r}, which is outside its folder")
        if not self.has(name):
            raise InputError(f"the model has no file {name!r}")
        try:
            yield
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"the model's {name} cannot be read: {error}") from None

    def json(self, name: str) -> Any:
        content = self.read(name)
        try:
            value = json.loads(content)
            json.dumps(value, ensure_ascii=False).encode()
            return value
        except UnicodeEncodeError:
            raise InputError(f"the model's {name} is not valid Unicode: it has a lone surrogate") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"the model's {name} is not JSON: {error}") from None

    def settings(self, name: str, kind: type[Settings]) -> Settings:
        """A missing file gives the defaults, where every field has one."""
        optional = not any(field.is_required() for field in kind.model_fields.values())
        try:
            return kind.model_validate({} if optional and not self.has(name) else self.json(name))
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"])) or "its content"
            raise InputError(f"the model's {name} is wrong: {field}: {first['msg']}") from None


def join(folder: str, name: str) -> str:
    return str(PurePosixPath(folder, name))


def in_memory(contents: Mapping[str, bytes]) -> Files:
    return Files(contents.__contains__, lambda name: io.BytesIO(contents[name]), lambda: sorted(contents))


def in_folder(root: Path) -> Files:
    def listing() -> list[str]:
        paths = (*root.glob("*"), *root.glob("onnx/*"))
        return sorted(path.relative_to(root).as_posix() for path in paths if path.is_file())

    return Files(lambda name: (root / name).is_file(), lambda name: (root / name).open("rb"), listing)


@contextmanager
def open_upload(upload: Path) -> Iterator[Files]:
    """A zip of a model's folder, or a bare ONNX file."""
    with upload.open("rb") as stream:
        if stream.read(2) != b"PK":
            yield in_memory({"model.onnx": upload.read_bytes()})
            return
        try:
            archive = zipfile.ZipFile(stream)
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            raise InputError(f"the model's zip is damaged: {error}") from None
        with archive:
            yield _in_zip(archive)


def _in_zip(archive: zipfile.ZipFile) -> Files:
    entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    if (size := sum(entry.file_size for entry in entries)) > MAX_UNPACKED_MODEL_BYTES:
        most = MAX_UNPACKED_MODEL_BYTES / 2**30
        raise InputError(f"the model's zip unpacks to {size / 2**30:.1f} GiB; the most is {most:g} GiB")
    named = {entry.filename: entry for entry in entries if not entry.filename.startswith("__MACOSX/")}
    # People zip the folder as often as its content.
    while named and all("/" in name for name in named) and len({name.split("/")[0] for name in named}) == 1:
        named = {name.split("/", 1)[1]: entry for name, entry in named.items()}
    return Files(
        named.__contains__,
        lambda name: archive.open(named[name]),
        lambda: sorted(named),
        lambda name: map_member(archive, named[name]),
    )
