"""Reading and writing `.ragtune` files: a zip of manifest.json and shared libraries."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ragtune.errors import BundleError
from ragtune.limits import MAX_UNPACKED_BYTES
from ragtune.runtime.archive import (
    OPERATOR,
    Source,
    digest_of,
    open_archive,
    read_checked,
    read_manifest,
    write_archive,
)
from ragtune.runtime.manifest import Library, Manifest

__all__ = ["Bundle", "Source", "digest_of", "merge_bundles", "read_bundle", "write_bundle"]


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    binaries: Mapping[str, bytes]
    """The libraries, by digest."""

    @property
    def kernels(self) -> tuple[Bundle, ...]:
        return (self,)

    def library_files(self) -> dict[str, bytes]:
        """By their paths in an archive."""
        return {library.path: self.binaries[library.digest] for library in self.manifest.libraries}

    def describe(self, library: Library) -> dict[str, Any]:
        """What a reader of a library's source needs beside it."""
        return {
            "operator": self.manifest.operator.canonical(),
            "signature": self.manifest.signature.model_dump(mode="json"),
            "target": library.target.model_dump(mode="json"),
            "schedule": library.schedule,
        }


def read_bundle(source: Source) -> Bundle:
    with open_archive(source, OPERATOR) as archive:
        manifest = read_manifest(archive, Manifest, MAX_UNPACKED_BYTES)
        paths = {library.digest: library.path for library in manifest.libraries}
        return Bundle(manifest, {digest: read_checked(archive, path, digest) for digest, path in paths.items()})


def write_bundle(bundle: Bundle) -> bytes:
    """The same bundle always gives the same bytes."""
    fields = bundle.manifest.to_json() | {"format_version": bundle.manifest.format_needed}
    manifest = json.dumps(fields, indent=1, allow_nan=False).encode()
    return write_archive({"manifest.json": manifest, **bundle.library_files()})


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
