"""A built library as a bundle of its own."""

from __future__ import annotations

from ragtune.operators import Operator
from ragtune.runtime.bundle import Bundle, write_bundle
from ragtune.runtime.manifest import Library, Manifest
from tuner.backends.signature import signature_of
from tuner.ops import program_of


def bundle_of(operator: Operator, library: Library, binary: bytes) -> bytes:
    manifest = Manifest(operator=operator, signature=signature_of(program_of(operator)), libraries=(library,))
    return write_bundle(Bundle(manifest, {library.digest: binary}))
