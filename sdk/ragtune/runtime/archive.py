"""The zip that every kind of bundle is. Whatever is wrong with one becomes a BundleError that names the file."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ragtune.errors import BundleError, RagtuneError
from ragtune.runtime.manifest import FORMAT_VERSION
from ragtune.runtime.tensor_file import ALIGNMENT
from ragtune.validation import explain

Source = str | os.PathLike[str] | bytes
GRAPH = "graph.json"
"""Only a model's bundle has it."""
_EXTRA = struct.Struct("<HH")
"""The id and the length of an extra field in a member's header."""
_PADDING_FIELD = 0x7472
_Parsed = TypeVar("_Parsed", bound=BaseModel)


@dataclass(frozen=True)
class Kind:
    contents: str
    loader: str


OPERATOR, MODEL = Kind("one operator", "load_kernel"), Kind("a whole model", "load_model")


class WrongKind(BundleError):
    """A bundle of another kind than the one expected."""


class Fault(BundleError):
    """What is wrong with a file, in words that go on from its name, as in "is damaged"."""


def digest_of(binary: bytes) -> str:
    return hashlib.sha256(binary).hexdigest()


def kind_of(source: Source) -> Kind:
    with open_archive(source) as archive:
        return _kind(archive)


def _kind(archive: zipfile.ZipFile) -> Kind:
    return MODEL if GRAPH in archive.namelist() else OPERATOR


@contextlib.contextmanager
def open_archive(source: Source, expected: Kind | None = None) -> Iterator[zipfile.ZipFile]:
    if not isinstance(source, str | os.PathLike | bytes):
        raise BundleError(f"a bundle is a path or bytes, not {type(source).__name__}")
    name = "the bundle" if isinstance(source, bytes) else os.fspath(source)
    try:
        with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
            if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in archive.infolist()):
                raise ValueError("unknown compression")
            if expected and (found := _kind(archive)) != expected:
                raise WrongKind(f"{name} holds {found.contents}, not {expected.contents}: use {found.loader}")
            yield archive
    except Fault as error:
        raise BundleError(f"{name} {error}") from None
    except RagtuneError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise BundleError(f"cannot read {name}: {error.strerror}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, ValueError, RuntimeError) as error:
        raise BundleError(f"{name} is cut off, damaged or not a ragtune bundle ({error}): fetch it again") from None


def write_archive(members: Mapping[str, bytes], stored: Container[str] = ()) -> bytes:
    """The same members always give the same bytes. Those named in `stored` are not compressed."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        add_members(archive, members, stored)
    return buffer.getvalue()


def add_members(archive: zipfile.ZipFile, members: Mapping[str, bytes], stored: Container[str] = ()) -> None:
    for path, content in members.items():
        compression = zipfile.ZIP_STORED if path in stored else zipfile.ZIP_DEFLATED
        archive.writestr(zipfile.ZipInfo(path), content, compression)


def add_mappable(archive: zipfile.ZipFile, path: str, pieces: Iterable[bytes]) -> str:
    """A member of any size, not compressed, that starts on a cache line. Returns its digest."""
    assert archive.fp
    entry, digest = zipfile.ZipInfo(path), hashlib.sha256()
    entry.CRC = 0
    padding = -(archive.fp.tell() + len(entry.FileHeader(zip64=True)) + _EXTRA.size) % ALIGNMENT
    entry.extra = _EXTRA.pack(_PADDING_FIELD, padding) + bytes(padding)
    with archive.open(entry, "w", force_zip64=True) as member:
        for piece in pieces:
            digest.update(piece)
            member.write(piece)
    return digest.hexdigest()


def read_manifest(archive: zipfile.ZipFile, kind: type[_Parsed], most_bytes: int) -> _Parsed:
    if (size := sum(member.file_size for member in archive.infolist())) > most_bytes:
        raise Fault(f"unpacks to {size:,} bytes, and the limit is {most_bytes:,}")
    fields = json.loads(_member(archive, "manifest.json"))
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise Fault(f"has format {version}, and this ragtune reads up to {FORMAT_VERSION}: upgrade ragtune")
    return parsed(kind, fields, "manifest")


def parsed(kind: type[_Parsed], fields: Any, name: str) -> _Parsed:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise Fault(f"has a bad {name}: {explain(error.errors()[:1])}") from None


def read_checked(archive: zipfile.ZipFile, path: str, digest: str) -> bytes:
    content = _member(archive, path)
    check_digest(path, digest_of(content), digest)
    return content


def check_digest(path: str, found: str, stated: str) -> None:
    if found != stated:
        raise Fault(f"is damaged: {path} does not match its digest")


def _member(archive: zipfile.ZipFile, path: str) -> bytes:
    with archive.open(path) as member:
        # Asking for the stated size keeps a member that understates it from filling memory.
        return member.read(archive.getinfo(path).file_size)
