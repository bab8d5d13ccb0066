"""Reading files as people save them, and writing them whole or not at all."""

from __future__ import annotations

import contextlib
import gzip
import io
import itertools
import json
import logging
import os
import re
import shutil
import sys
import tempfile
import uuid
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ragtune.errors import InputError
from ragtune.limits import MAX_FILE_BYTES, MAX_LENGTHS

FilePath = str | os.PathLike[str]

_OTHER_PACKERS = {b"BZh91AY&SY": "bzip2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_PIECE = 1 << 20

# It takes an empty text for one that it failed to decode, and would say so on standard error.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


def display_name(path: FilePath) -> str:
    return "standard input" if path == "-" else os.fspath(path)


def read_bytes(path: FilePath) -> bytes:
    """A file's content, unpacked if it is gzip. `-` is standard input."""
    name = display_name(path)
    try:
        if path == "-":
            if sys.stdin is None:
                raise InputError("cannot read standard input: it is closed")
            data = _read_within_limit(sys.stdin.buffer, name)
        else:
            with open(path, "rb") as file:
                data = _read_within_limit(file, name)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from None
    return unpacked(data, name)


def unpacked(data: bytes, name: str) -> bytes:
    """What gzip holds. Other data stays as it is."""
    for mark, packer in _OTHER_PACKERS.items():
        if data.startswith(mark):
            raise InputError(f"{name} is packed with {packer}: unpack it, or pack it with gzip")
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        return _read_within_limit(gzip.GzipFile(fileobj=io.BytesIO(data)), name)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {name}: {error}") from None


def _read_within_limit(file: IO[bytes] | gzip.GzipFile, name: str) -> bytes:
    data = io.BytesIO()
    while chunk := file.read(_PIECE):
        data.write(chunk)
        if data.tell() > MAX_FILE_BYTES:
            raise InputError(f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20:,} MiB")
    return data.getvalue()


def check_count(count: int, name: str) -> None:
    if count > MAX_LENGTHS:
        raise InputError(f"{name} holds more than the limit of {MAX_LENGTHS:,} lengths")


def decode(data: bytes, name: str) -> str:
    """Text in any Unicode encoding, or else in Windows-1252, with every line ending as a line feed."""
    from bs4.dammit import UnicodeDammit

    text = UnicodeDammit(
        data,
        # Latin-1 fits any bytes, so a statistical guess, which goes wrong on short files, is never reached.
        user_encodings=[json.detect_encoding(data), "windows-1252", "latin-1"],
        # Without a byte-order mark, these would take a raw array of int32 for text.
        exclude_encodings=["utf-32-le", "utf-32-be"],
    ).unicode_markup
    if text is None or "\0" in text:
        raise InputError(f"{name} is not a text file, or it is damaged or cut off")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def pieces(text: str) -> Iterator[str]:
    """Whole lines, about a megabyte at a time: a list of all the lines would take several times the text's memory."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _PIECE) + 1 or len(text)
        yield text[start:end]
        start = end


def lines(text: str) -> Iterator[str]:
    return itertools.chain.from_iterable(map(io.StringIO, pieces(text)))


def without_fence(text: str) -> str:
    """For what was pasted from Markdown."""
    fence = re.match(r"\s*```\w*", text)
    return "\n" * fence[0].count("\n") + text[fence.end() :].rstrip().removesuffix("```") if fence else text


def without_leading_comments(text: str) -> str:
    """They become blank lines, so that messages still count lines from the top."""
    comments = re.match(r"(?:\s*(?://|#).*\n)*+", text)
    return "\n" * comments[0].count("\n") + text[comments.end() :] if comments else text


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    # Commas far outnumber strings only in a list of numbers, so one that is too long is refused before it is built.
    check_count(text.count(",") // (text.count('"') // 2 or 1), name)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_float=_number)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno + first_line - 1}, column {error.colno}"
        raise InputError(f"{name} is not valid JSON: {error.msg} at {place}") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None


def _number(text: str) -> float:
    """JSON has one kind of number: `8.0` is 8."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return fields


def read_json(path: FilePath) -> Any:
    name = display_name(path)
    text = without_leading_comments(without_fence(decode(read_bytes(path), name)))
    if not text or text.isspace():
        raise InputError(f"{name} is empty")
    return parse_json(text, name)


def write_bytes(path: FilePath, data: bytes) -> Path:
    with replacing(path) as scratch:
        scratch.write_bytes(data)
    return Path(path)


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """A file to write, which then replaces `path` in one step, so that a failure leaves the old one as it was."""
    target = Path(os.path.realpath(path))
    try:
        is_special = target.exists() and not target.is_file()  # A device or a pipe must not be replaced.
        scratch = (Path(tempfile.gettempdir()) if is_special else target.parent) / f".{uuid.uuid4().hex}.part"
        try:
            yield scratch
            if is_special:
                with scratch.open("rb") as source, target.open("wb") as sink:
                    shutil.copyfileobj(source, sink)
            else:
                scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror}") from None
