"""From what a user names to one upload, which holds only the files that the front ends read."""

from __future__ import annotations

import io
import re
import shutil
import zipfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO

from ragtune.errors import InputError
from tuner.graph.frontends import sentence, tokenizer, weights
from tuner.graph.frontends.config import read_config
from tuner.graph.frontends.files import Files, in_folder, join, open_upload

_HUB_NAME = re.compile(r"(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_SUFFIXES = (".onnx", ".zip", ".safetensors", *weights.PICKLES)


def gather_to(model: str, upload: Path) -> None:
    """`model` is a Hugging Face name, a folder, a zip of one, or an ONNX file. The same files give the same bytes."""
    path = Path(model).expanduser()
    with upload.open("wb") as stream:
        if model and path.is_dir():
            _zip(stream, in_folder(path))
        elif path.is_file():
            _zip_from_file(stream, path)
        elif not _HUB_NAME.fullmatch(model) or model.endswith(_SUFFIXES) or ".." in model or "--" in model:
            raise InputError(f"there is no file or folder {model!r}, and it is not a Hugging Face name")
        else:
            from tuner.graph.frontends.hub import on_hub

            _zip(stream, on_hub(model))


def find_onnx(files: Files) -> str | None:
    """The ONNX file to import, or None where there are safetensors, which are preferred."""
    folder = sentence.encoder_folder(files)
    if weights.has_weights(files, folder):
        return None
    found = [name for name in files.listing() if name.endswith(".onnx")]
    for usual in ("model.onnx", "onnx/model.onnx"):
        if usual in found:
            return usual
    if len(found) > 1:
        raise InputError(f"the model has several ONNX files ({', '.join(found[:5])}); name one of them")
    if not found:
        raise weights.missing(files, folder)
    return found[0]


def needed_files(files: Files, onnx_name: str | None = None) -> dict[str, str]:
    """For each name in the upload, the name of its file among `files`."""
    folder = sentence.encoder_folder(files)
    contents = {}
    if onnx_name := onnx_name or find_onnx(files):
        from tuner.graph.frontends.onnx_file import external_files, parse

        place = str(PurePosixPath(onnx_name).parent)
        contents["model.onnx"] = onnx_name
        for name in external_files(parse(files.read(onnx_name))):
            contents[join("", name)] = join(place, name)
        if not tokenizer.has_tokenizer(files, folder):
            return contents  # Whatever else is in that folder may have nothing to do with the model.
        names = []
    else:
        # Before the weights, so that a model which will be refused is not downloaded.
        read_config(files, folder)
        names = weights.weight_files(files, folder)
    beside = [join(folder, name) for name in ("config.json", *tokenizer.FILES)]
    names += [*sentence.module_files(files), *filter(files.has, beside)]
    contents |= {name: name for name in names}
    # Most models have this file, and few need it. Without it they keep the digest that they had in release 0.1.0.
    rest = {name: source for name, source in contents.items() if name != join(folder, "special_tokens_map.json")}
    return rest if rest == contents or _same_tokenizer(files, rest, contents, folder) else contents


def _same_tokenizer(files: Files, one: Collection[str], other: Collection[str], folder: str) -> bool:
    try:
        first, second = (
            tokenizer.read_tokenizer(replace(files, has=each.__contains__), folder) for each in (one, other)
        )
    except InputError:
        return False
    return first == second


def _zip_from_file(stream: IO[bytes], path: Path) -> None:
    if path.suffix in weights.PICKLES:
        raise weights.pickled(path.name)
    if path.suffix == ".safetensors" or path.name == "config.json":
        raise InputError(f"{path.name} is one part of a model; name its folder")
    if path.suffix == ".zip":
        with open_upload(path) as files:
            _zip(stream, files)
        return
    root = path.absolute().parent
    # Repositories on the hub keep their exports in onnx/, and the tokenizer above.
    if root.name == "onnx" and (root.parent / "config.json").is_file():
        root = root.parent
    _zip(stream, in_folder(root), path.absolute().relative_to(root).as_posix())


def _zip(stream: IO[bytes], files: Files, onnx_name: str | None = None) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, source in sorted(needed_files(files, onnx_name).items()):
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o644 << 16
            with files.open(source) as file:
                entry.file_size = file.seek(0, io.SEEK_END)
                file.seek(0)
                with archive.open(entry, "w") as member:
                    shutil.copyfileobj(file, member)
