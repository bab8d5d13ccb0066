"""A model's `.ragtune` file: manifest.json, graph.json, a library for each kernel, parameters and a tokenizer."""

from __future__ import annotations

import contextlib
import hashlib
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, RootModel

from ragtune.limits import MAX_UNPACKED_MODEL_BYTES
from ragtune.runtime.archive import (
    GRAPH,
    MODEL,
    Source,
    check_digest,
    digest_of,
    open_archive,
    parsed,
    read_checked,
    read_manifest,
    write_archive,
)
from ragtune.runtime.arrays import Array
from ragtune.runtime.bundle import Bundle, read_bundle
from ragtune.runtime.manifest import Frozen, Manifest
from ragtune.runtime.memory import allocate
from ragtune.runtime.steps import Steps
from ragtune.runtime.text_settings import Text

PARAMETERS, TOKENIZER = "parameters.safetensors", "tokenizer.json"
_DTYPES = {"F32": "float32", "I64": "int64"}
_PIECE = 1 << 20


class ModelManifest(Frozen):
    format_version: int = 2
    operator: dict[str, Any]
    kernels: tuple[Manifest, ...]
    digests: dict[str, str]
    """SHA-256 of each file that is not a library."""
    text: Text | None = None
    workload: dict[str, Any] | None = None

    @property
    def format_needed(self) -> int:
        return max([2, *(kernel.format_needed for kernel in self.kernels)])

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json") | {"kernels": [kernel.to_json() for kernel in self.kernels]}


@dataclass(frozen=True)
class ModelBundle:
    """All but the graph and the parameters."""

    manifest: ModelManifest
    kernels: tuple[Bundle, ...]


class _Stored(BaseModel):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def pack_parameters(parameters: Mapping[str, Array]) -> bytes:
    from safetensors.numpy import save

    return bytes(save({name: np.require(values, requirements="C") for name, values in parameters.items()}))


def write_model_bundle(
    operator: dict[str, Any],
    steps: Steps,
    kernels: Sequence[bytes],
    parameters: bytes,
    text: Text | None = None,
    tokenizer: bytes | None = None,
    workload: dict[str, Any] | None = None,
) -> bytes:
    """`kernels` has a bundle for each of the model's kernels. The same parts always give the same bytes."""
    bundles = [read_bundle(kernel) for kernel in kernels]
    files = {GRAPH: steps.model_dump_json(indent=1, exclude_defaults=True).encode(), PARAMETERS: parameters}
    files |= {TOKENIZER: tokenizer} if tokenizer else {}
    digests = {path: digest_of(content) for path, content in files.items()}
    manifests = tuple(bundle.manifest for bundle in bundles)
    manifest = ModelManifest(operator=operator, kernels=manifests, digests=digests, text=text, workload=workload)
    fields = manifest.to_json() | {"format_version": manifest.format_needed}
    for bundle in bundles:
        files |= {library.path: bundle.binaries[library.digest] for library in bundle.manifest.libraries}
    # Weights hardly shrink, and inflating them would be most of the time to load.
    return write_archive({"manifest.json": json.dumps(fields, indent=1).encode(), **files}, stored=[PARAMETERS])


def read_model_bundle(source: Source) -> ModelBundle:
    with open_model(source) as reader:
        kernels = [
            Bundle(kernel, {each.digest: reader.read(each.path, each.digest) for each in kernel.libraries})
            for kernel in reader.manifest.kernels
        ]
        return ModelBundle(reader.manifest, tuple(kernels))


def read_model_manifest(source: Source) -> ModelManifest:
    with open_model(source) as reader:
        return reader.manifest


@contextlib.contextmanager
def open_model(source: Source) -> Iterator[ModelReader]:
    with open_archive(source, MODEL) as archive:
        yield ModelReader(archive)


class _ReadOnDemand(dict[str, bytes]):
    def __init__(self, read: Callable[[str], bytes]) -> None:
        self._read = read

    def __missing__(self, digest: str) -> bytes:
        return self.setdefault(digest, self._read(digest))


class ModelReader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.manifest = read_manifest(archive, ModelManifest, MAX_UNPACKED_MODEL_BYTES)
        self.steps = parsed(Steps, json.loads(self.read(GRAPH)), "graph")

    def read(self, path: str, digest: str | None = None) -> bytes:
        return read_checked(self._archive, path, digest or self.manifest.digests[path])

    def kernel(self, number: int) -> Bundle:
        """A library is read when it is first asked for, since most are for other devices."""
        manifest = self.manifest.kernels[number]
        paths = {library.digest: library.path for library in manifest.libraries}
        return Bundle(manifest, _ReadOnDemand(lambda digest: self.read(paths[digest], digest)))

    def parameters(self) -> Iterator[tuple[str, Array]]:
        """One at a time, so that a weight can be dropped once it is packed. `safetensors` reads only whole files."""
        digest = hashlib.sha256()
        with self._archive.open(PARAMETERS) as file:

            def take(count: int) -> bytes:
                if len(content := file.read(count)) != count:
                    raise EOFError(f"{PARAMETERS} ends early")
                digest.update(content)
                return content

            size = self._archive.getinfo(PARAMETERS).file_size
            fields = json.loads(take(min(int.from_bytes(take(8), "little"), size)))
            header = parsed(RootModel[dict[str, _Stored]], fields, "list of parameters").root
            wanted = {name: value for name, value in self.steps.values.items() if value.rows is None}
            if sum(value.row_bytes for value in wanted.values()) > size:
                raise EOFError(f"{PARAMETERS} ends early")
            for name in sorted(wanted, key=lambda name: header[name].data_offsets):
                value = wanted[name]
                if (_DTYPES[header[name].dtype], header[name].shape) != (value.dtype, value.sizes):
                    raise ValueError(f"the parameter {name} is not what the graph says")
                values = allocate(value.sizes, np.dtype(value.dtype))
                raw = values.reshape(-1).view(np.uint8)
                for start in range(0, len(raw), _PIECE):
                    raw[start : start + _PIECE] = np.frombuffer(take(min(_PIECE, len(raw) - start)), np.uint8)
                yield name, values
        check_digest(PARAMETERS, digest.hexdigest(), self.manifest.digests[PARAMETERS])
