"""From what a user names to one upload, which holds only the files that the front ends read."""

from __future__ import annotations

import io
import re
import zipfile
from pathlib import Path, PurePosixPath

from ragtune.errors import InputError
from tuner.graph.frontends import sentence, tokenizer, weights
from tuner.graph.frontends.config import read_config
from tuner.graph.frontends.files import Files, in_folder, in_memory, join, open_upload

_HUB_NAME = re.compile(r"(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_SUFFIXES = (".onnx", ".zip", ".safetensors", *weights.PICKLES)


def gather_source(model: str) -> bytes:
    """`model` is a Hugging Face name, a folder, a zip of one, or an ONNX file. The same files give the same bytes."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return _zipped(needed_files(in_folder(path)))
    if path.is_file():
        return _zipped(_from_file(path))
    if not _HUB_NAME.fullmatch(model) or model.endswith(_SUFFIXES) or ".." in model or "--" in model:
        raise InputError(f"there is no file or folder {model!r}, and it is not a Hugging Face name")
    from tuner.graph.frontends.hub import on_hub

    return _zipped(needed_files(on_hub(model)))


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


def needed_files(files: Files, onnx_name: str | None = None) -> dict[str, bytes]:
    folder = sentence.encoder_folder(files)
    contents = {}
    if onnx_name := onnx_name or find_onnx(files):
        from tuner.graph.frontends.onnx_file import external_files, parse

        place = str(PurePosixPath(onnx_name).parent)
        contents["model.onnx"] = files.read(onnx_name)
        for name in external_files(parse(contents["model.onnx"])):
            contents[join("", name)] = files.read(join(place, name))
        if not tokenizer.has_tokenizer(files, folder):
            return contents  # Whatever else is in that folder may have nothing to do with the model.
        names = []
    else:
        # Before the weights, so that a model which will be refused is not downloaded.
        read_config(files, folder)
        names = weights.weight_files(files, folder)
    beside = [join(folder, name) for name in ("config.json", *tokenizer.FILES)]
    names += [*sentence.module_files(files), *filter(files.has, beside)]
    contents |= {name: files.read(name) for name in names}
    # Most models have this file, and few need it. Without it they keep the digest that they had in release 0.1.0.
    rest = {name: content for name, content in contents.items() if name != join(folder, "special_tokens_map.json")}
    return rest if rest == contents or _same_tokenizer(rest, contents, folder) else contents


def _same_tokenizer(one: dict[str, bytes], other: dict[str, bytes], folder: str) -> bool:
    try:
        return tokenizer.read_tokenizer(in_memory(one), folder) == tokenizer.read_tokenizer(in_memory(other), folder)
    except InputError:
        return False


def _from_file(path: Path) -> dict[str, bytes]:
    if path.suffix in weights.PICKLES:
        raise weights.pickled(path.name)
    if path.suffix == ".safetensors" or path.name == "config.json":
        raise InputError(f"{path.name} is one part of a model; name its folder")
    if path.suffix == ".zip":
        with open_upload(path) as files:
            return needed_files(files)
    root = path.absolute().parent
    # Repositories on the hub keep their exports in onnx/, and the tokenizer above.
    if root.name == "onnx" and (root.parent / "config.json").is_file():
        root = root.parent
    return needed_files(in_folder(root), path.absolute().relative_to(root).as_posix())


def _zipped(contents: dict[str, bytes]) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name in sorted(contents):
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o644 << 16
            archive.writestr(entry, contents[name])
    return stream.getvalue()
