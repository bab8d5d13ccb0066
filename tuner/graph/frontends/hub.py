"""A model's files on the Hugging Face hub, or without a network, in its cache."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

import huggingface_hub as hub

from ragtune.errors import InputError
from tuner.graph.frontends.files import Files, in_folder

_DECISIVE = ("modules.json", "tokenizer.json", "tokenizer_config.json")
_DECISIVE_WITH_MODULES = ("sentence_bert_config.json", "config_sentence_transformers.json")
"""A model may lack these, and then gives other results."""


def on_hub(repository: str) -> Files:
    """A file is downloaded when it is read."""
    try:
        names = sorted(hub.list_repo_files(repository))
    except Exception as error:  # The client's errors have no common root, and differ between its releases.
        cached = hub.try_to_load_from_cache(repository, "config.json")
        if isinstance(cached, str):
            return _in_cache(repository, Path(cached).parent, _reason(error))
        raise InputError(
            f"{repository!r} is not a file or folder, and the Hugging Face hub did not give it: {_reason(error)}"
        ) from None

    def fetch(name: str) -> IO[bytes]:
        try:
            path = Path(hub.hf_hub_download(repository, name))
        except Exception as error:
            raise InputError(f"{name} of {repository} could not be downloaded: {_reason(error)}") from None
        with suppress(OSError):  # The cache may be read-only.
            _listing_of(repository, path.parents[name.count("/")]).write_text(json.dumps(names))
        return path.open("rb")

    return Files(names.__contains__, fetch, lambda: names)


def _in_cache(repository: str, snapshot: Path, reason: str) -> Files:
    """A snapshot has only what someone asked for, so a file that is not in it may still be the model's."""
    cached, listed = in_folder(snapshot), None
    with suppress(OSError, ValueError):
        listed = json.loads(_listing_of(repository, snapshot).read_bytes())
    decisive = _DECISIVE + (_DECISIVE_WITH_MODULES if cached.has("modules.json") else ())

    def lacking(name: str) -> InputError:
        return InputError(
            f"the Hugging Face hub did not give {repository!r} ({reason}), and its cache lacks {name}, which the model "
            f"may need: try again, or to take the cached files as the whole model, name the folder {snapshot}"
        )

    def has(name: str) -> bool:
        if listed is not None:
            return name in listed
        may_matter = PurePosixPath(name).name in decisive and not cached.has(name)
        if may_matter and hub.try_to_load_from_cache(repository, name) is None:  # Else the hub said it has none.
            raise lacking(name)
        return cached.has(name)

    def fetch(name: str) -> IO[bytes]:
        if not cached.has(name):
            raise lacking(name)
        return cached.opener(name)

    return Files(has, fetch, lambda: listed or cached.listing())


def _listing_of(repository: str, snapshot: Path) -> Path:
    """Where the names of all of a revision's files are kept."""
    return Path(hub.cached_assets_path("ragtune", repository, "listings"), f"{snapshot.name}.json")


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
