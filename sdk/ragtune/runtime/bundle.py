"""Reading and writing `.ragtune` files: a zip of manifest.json and shared libraries."""

from __future__ import annotations

import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from ragtune.errors import BundleError
from ragtune.runtime.manifest import FORMAT_VERSION, Library, Manifest

MAX_UNPACKED_BYTES = 1 << 30
Source = str | os.PathLike[str] | bytes


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    binaries: Mapping[str, bytes]
    """The libraries, by digest."""


def digest_of(binary: bytes) -> str:
    return hashlib.sha256(binary).hexdigest()


def read_bundle(source: Source) -> Bundle:
    if not isinstance(source, str | os.PathLike | bytes):
        raise BundleError(f"a bundle is a path or bytes, not {type(source).__name__}")
    name = "the bundle" if isinstance(source, bytes) else os.fspath(source)
    try:
        with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
            return _read_archive(archive)
    except BundleError as error:
        raise BundleError(f"{name} {error}") from None
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise BundleError(f"cannot read {name}: {error.strerror}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, ValueError, RuntimeError) as error:
        raise BundleError(f"{name} is cut off, damaged or not a ragtune bundle ({error}): fetch it again") from None


def _read_archive(archive: zipfile.ZipFile) -> Bundle:
    size = sum(member.file_size for member in archive.infolist())
    if size > MAX_UNPACKED_BYTES:
        raise BundleError(f"unpacks to {size:,} bytes, and the limit is {MAX_UNPACKED_BYTES:,}")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise ValueError("unknown compression")
    fields = json.loads(_read_member(archive, "manifest.json"))
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BundleError(f"has format {version}, and this ragtune reads up to {FORMAT_VERSION}: upgrade ragtune")
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise BundleError(f"has a bad manifest: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    paths = {library.digest: library.path for library in manifest.libraries}
    binaries = {digest: _read_member(archive, path) for digest, path in paths.items()}
    for digest, binary in binaries.items():
        if digest_of(binary) != digest:
            raise BundleError(f"is damaged: {paths[digest]} does not match its digest")
    return Bundle(manifest, binaries)


def _read_member(archive: zipfile.ZipFile, path: str) -> bytes:
    with archive.open(path) as member:
        # Asking for the stated size keeps a member that understates it from filling memory.
        return member.read(archive.getinfo(path).file_size)


def write_bundle(bundle: Bundle) -> bytes:
    """The same bundle always gives the same bytes."""
    fields = bundle.manifest.model_dump(mode="json") | {"operator": bundle.manifest.operator.canonical()}
    members = {"manifest.json": json.dumps(fields, indent=1, allow_nan=False).encode()}
    members |= {library.path: bundle.binaries[library.digest] for library in bundle.manifest.libraries}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in members.items():
            archive.writestr(zipfile.ZipInfo(path), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def merge_bundles(parts: Sequence[tuple[bytes, Mapping[str, Any]]], workload: dict[str, Any] | None = None) -> bytes:
    """One bundle with the libraries of all, each with its part's provenance. The first for a target wins."""
    bundles = [read_bundle(part) for part, _ in parts]
    if len({json.dumps(b.manifest.operator.canonical(), sort_keys=True) for b in bundles}) != 1:
        raise BundleError("only bundles of one operator can be merged")
    libraries: dict[tuple[str, int], Library] = {}
    binaries: dict[str, bytes] = {}
    for bundle, (_, provenance) in zip(bundles, parts, strict=True):
        binaries |= bundle.binaries
        for library in bundle.manifest.libraries:
            described = library.model_copy(update={"provenance": {**library.provenance, **provenance}})
            libraries.setdefault((library.target.device_class, library.threads), described)
    manifest = bundles[0].manifest.model_copy(update={"libraries": tuple(libraries.values()), "workload": workload})
    return write_bundle(Bundle(manifest, binaries))
