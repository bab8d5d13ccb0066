"""Calibration samples: a text a line, a JSON list, or a model's packed inputs in an .npz file."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragtune.errors import InputError
from ragtune.files import decode, parse_json, unpacked
from ragtune.limits import MAX_CALIBRATION_BYTES


@dataclass(frozen=True)
class Samples:
    texts: tuple[tuple[str, ...], ...] = ()
    """One text each, or the two of a pair."""
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        """Of what the file says, however it was saved."""
        shapes = {name: [values.dtype.name, values.shape] for name, values in self.arrays.items()}
        digest = hashlib.sha256(json.dumps([self.texts, shapes], sort_keys=True).encode())
        for name in sorted(self.arrays):
            digest.update(self.arrays[name].tobytes())
        return digest.hexdigest()


def parse_samples(data: bytes, name: str = "the calibration file") -> Samples:
    data = unpacked(data, name)
    _check_size(len(data), name)
    if data.startswith(b"PK\x03\x04"):
        return Samples(arrays=_arrays(data, name))
    text = decode(data, name).strip()
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    entries: Any = [line.split("\t") for line in lines]
    if text.startswith("[") and text[1:].lstrip()[:1] in ('"', "[", "{", "]"):
        is_one_value = not (len(lines) > 1 and all(line[0] + line[-1] == "[]" for line in lines))
        entries = parse_json(text, name) if is_one_value else [parse_json(line, name) for line in lines]
    elif text.startswith('{"'):
        raise InputError(f"{name} holds JSON records: give only their texts, one a line")
    texts = []
    for number, entry in enumerate(entries, 1):
        parts = entry if isinstance(entry, list) else [entry]
        if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
            raise InputError(f"sample {number} of {name} must be one text or a pair, with a tab between the two")
        texts.append(tuple(part.strip() for part in parts))
    if not texts:
        raise InputError(f"{name} has no samples")
    return Samples(tuple(texts))


def _arrays(data: bytes, name: str) -> dict[str, NDArray[Any]]:
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            _check_size(sum(member.file_size for member in archive.zip.infolist()), name)
            arrays = {key: np.asarray(archive[key]) for key in archive.files}
    except InputError:
        raise
    except (ValueError, OSError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{name} is not an .npz file of plain arrays: {error}") from None
    if "offsets" not in arrays or any(values.dtype.kind not in "iuf" for values in arrays.values()):
        raise InputError(f"{name} must be text, or an .npz file of the model's packed inputs and their offsets")
    return {key: values.astype("<f4" if values.dtype.kind == "f" else "<i8") for key, values in arrays.items()}


def _check_size(size: int, name: str) -> None:
    if size > MAX_CALIBRATION_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_CALIBRATION_BYTES >> 20} MiB: a few hundred will do")
