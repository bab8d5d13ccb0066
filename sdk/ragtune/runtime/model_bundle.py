"""A model's `.ragtune` file: manifest.json, graph.json, a library for each kernel, parameters and a tokenizer."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

from pydantic import Field

from ragtune.limits import MAX_UNPACKED_MODEL_BYTES
from ragtune.runtime.archive import (
    GRAPH,
    MODEL,
    Source,
    add_mappable,
    add_members,
    check_digest,
    digest_of,
    open_archive,
    parsed,
    read_checked,
    read_manifest,
)
from ragtune.runtime.arrays import Array
from ragtune.runtime.bundle import Bundle, read_bundle
from ragtune.runtime.chunking import Chunking
from ragtune.runtime.manifest import Frozen, Manifest
from ragtune.runtime.mapping import map_member, release
from ragtune.runtime.parameters import Parameters
from ragtune.runtime.steps import Steps
from ragtune.runtime.text_settings import Text

PARAMETERS, TOKENIZER = "parameters.safetensors", "tokenizer.json"
_PIECE = 1 << 22


class ModelManifest(Frozen):
    format_version: int = 2
    operator: dict[str, Any]
    kernels: tuple[Manifest, ...]
    digests: dict[str, str]
    """SHA-256 of each file that is not a library."""
    text: Text | None = None
    workload: dict[str, Any] | None = None
    chunkings: dict[str, Chunking] = Field(default_factory=dict)
    """By device class, where the search found a better one than the default."""
    plan: dict[str, bool | int | str] = Field(default_factory=dict)
    """With a quality, the knobs that chose its precisions and fusions."""

    @property
    def format_needed(self) -> int:
        own = 3 if self.chunkings or self.plan else self.text.format_needed if self.text else 2
        return max([own, *(kernel.format_needed for kernel in self.kernels)])

    def to_json(self) -> dict[str, Any]:
        fields = self.model_dump(
            mode="json", exclude={name for name in ("chunkings", "plan") if not getattr(self, name)}
        )
        return fields | {
            "kernels": [each.to_json() for each in self.kernels],
            "text": self.text and self.text.to_json(),
        }


@dataclass(frozen=True)
class ModelBundle:
    """All but the graph and the parameters."""

    manifest: ModelManifest
    kernels: tuple[Bundle, ...]


@dataclass(frozen=True)
class ModelParts:
    """All that a model's bundle is made of but its parameters."""

    operator: dict[str, Any]
    steps: Steps
    kernels: Sequence[bytes]
    """A bundle for each."""
    text: Text | None = None
    tokenizer: bytes | None = None
    workload: dict[str, Any] | None = None
    chunkings: Mapping[str, Chunking] | None = None
    plan: Mapping[str, bool | int | str] | None = None

    def write(self, file: IO[bytes], parameters: Iterable[bytes]) -> None:
        """`parameters` are the pieces of their file. The same parts always give the same bytes."""
        bundles = [read_bundle(kernel) for kernel in self.kernels]
        files = {GRAPH: self.steps.model_dump_json(indent=1, exclude_defaults=True).encode()}
        files |= {TOKENIZER: self.tokenizer} if self.tokenizer else {}
        digests = {path: digest_of(content) for path, content in files.items()}
        for bundle in bundles:
            files |= bundle.library_files()
        with zipfile.ZipFile(file, "w") as archive:
            add_members(archive, files)
            digests[PARAMETERS] = add_mappable(archive, PARAMETERS, parameters)
            manifest = ModelManifest(
                operator=self.operator,
                kernels=tuple(bundle.manifest for bundle in bundles),
                digests=digests,
                text=self.text,
                workload=self.workload,
                chunkings=dict(self.chunkings or {}),
                plan=dict(self.plan or {}),
            )
            needed = self.steps.format_needed([kernel.signature for kernel in manifest.kernels])
            fields = manifest.to_json() | {"format_version": max(manifest.format_needed, needed)}
            add_members(archive, {"manifest.json": json.dumps(fields, indent=1).encode()})

    def to_bytes(self, parameters: bytes = b"") -> bytes:
        """Without `parameters`, it is for a `LooseModel`."""
        file = io.BytesIO()
        self.write(file, [parameters])
        return file.getvalue()


@dataclass(frozen=True)
class LooseModel:
    """A bundle whose parameters are in a file of their own, which a board shares among the models that it tries."""

    bundle: bytes
    parameters: Array


def read_model_bundle(source: Source) -> ModelBundle:
    with open_model(source) as reader:
        return ModelBundle(reader.manifest, reader.kernels())


def read_model_manifest(source: Source) -> ModelManifest:
    with open_model(source) as reader:
        return reader.manifest


@contextlib.contextmanager
def open_model(source: Source | LooseModel) -> Iterator[ModelReader]:
    bundle, parameters = (source.bundle, source.parameters) if isinstance(source, LooseModel) else (source, None)
    with open_archive(bundle, MODEL) as archive:
        yield ModelReader(archive, parameters)


class _ReadOnDemand(dict[str, bytes]):
    def __init__(self, read: Callable[[str], bytes]) -> None:
        self._read = read

    def __missing__(self, digest: str) -> bytes:
        return self.setdefault(digest, self._read(digest))


class ModelReader:
    def __init__(self, archive: zipfile.ZipFile, parameters: Array | None = None) -> None:
        self._archive, self._parameters = archive, parameters
        self.manifest = read_manifest(archive, ModelManifest, MAX_UNPACKED_MODEL_BYTES)
        self.steps = parsed(Steps, json.loads(self.read(GRAPH)), "graph")

    def read(self, path: str, digest: str | None = None) -> bytes:
        return read_checked(self._archive, path, digest or self.manifest.digests[path])

    def kernel(self, number: int) -> Bundle:
        """A library is read when it is first asked for, since most are for other devices."""
        manifest = self.manifest.kernels[number]
        paths = {library.digest: library.path for library in manifest.libraries}
        return Bundle(manifest, _ReadOnDemand(lambda digest: self.read(paths[digest], digest)))

    def kernels(self) -> tuple[Bundle, ...]:
        """With all their libraries, read now."""
        return tuple(
            Bundle(kernel, {each.digest: self.read(each.path, each.digest) for each in kernel.libraries})
            for kernel in self.manifest.kernels
        )

    def parameter_file(self) -> Array:
        """Mapped, and not checked."""
        return map_member(self._archive, self._archive.getinfo(PARAMETERS))

    def parameters(self) -> Parameters:
        if self._parameters is not None:
            return Parameters(self._parameters, self.steps.parameters)
        content, digest = self.parameter_file(), hashlib.sha256()
        parameters = Parameters(content, self.steps.parameters)
        for start in range(0, len(content), _PIECE):
            digest.update(content[start : start + _PIECE].data)
            release(content[start : start + _PIECE])
        check_digest(PARAMETERS, digest.hexdigest(), self.manifest.digests[PARAMETERS])
        return parameters
