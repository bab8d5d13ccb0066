"""Calibration samples: a text a line, a JSON list, or a model's packed inputs in an .npz file."""

from __future__ import annotations

import hashlib
import io
import json
import re
import zipfile
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragtune.cells import looks_like_number
from ragtune.errors import InputError
from ragtune.files import decode, parse_json, unpacked, without_fence, without_leading_comments
from ragtune.json_tables import JSON_START
from ragtune.limits import MAX_CALIBRATION_BYTES

_TEXTS = re.compile(r"id|idx|label|(text|sentence|prompt|question|query|passage)_?[\dab]?")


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
    entries = _entries(decode(data, name).strip(), name)
    texts = []
    for number, entry in enumerate(entries, 1):
        parts = entry if isinstance(entry, list) else [entry]
        if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
            raise InputError(f"sample {number} of {name} must be one text or a pair, with a tab between the two")
        texts.append(tuple(part.strip() for part in parts))
    if not texts:
        raise InputError(f"{name} has no samples")
    return Samples(tuple(texts))


def _entries(text: str, name: str) -> list[Any]:
    """What is plainly JSON or a table is never taken for lines of text."""
    bare = without_leading_comments(without_fence(text)).strip()
    if JSON_START.match(bare):
        lines = [line.strip() for line in bare.split("\n") if line.strip()]
        is_one_value = not (len(lines) > 1 and all(line[0] + line[-1] in ("[]", "{}") for line in lines))
        value = parse_json(bare, name) if is_one_value else [parse_json(line, name) for line in lines]
        if isinstance(value, dict) and len(value) == 1 and isinstance(inner := next(iter(value.values())), list):
            value = inner
        if isinstance(value, dict) or any(isinstance(entry, dict) for entry in value):
            raise InputError(f"{name} holds JSON records: give only their texts, one a line or as a JSON list")
        return list(value)
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if lines and all(map(looks_like_number, lines)):
        raise InputError(f"{name} holds only numbers: calibration needs the texts themselves, one a line")
    header = re.split(r"[,;\t]", lines[0][:1000].replace('"', "").lower()) if lines else []
    if len(header) > 1 and all(re.fullmatch(r"\w*", cell) for cell in header) and any(map(_TEXTS.fullmatch, header)):
        raise InputError(f"{name} is a table with the header {lines[0][:80]!r}: give only its texts, one a line")
    return [line.split("\t") for line in lines]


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
