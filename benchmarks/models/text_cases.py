"""The cases of the benchmark on real text: their texts, their bundles, and the files that the peers read."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.command import run_job
from benchmarks.models.cases import MINILM, minilm_onnx
from ragtune.files import read_bytes, write_bytes
from ragtune.texts import parse_texts

Entry = tuple[str, ...]
"""A text, or a pair."""

MODERNBERT = "answerdotai/ModernBERT-base"
MIX = "mix"
"""The bundle that is tuned with --quality."""
SINGLE_PRECISIONS = ("float32", "bfloat16", "int8")
_TIMED = {"sentences": 64, "passages": 12}
_FLOAT32_PEERS = ("pytorch", "onnxruntime", "openvino")
_CHEAPER_PEERS = ("onnxruntime_int8", "openvino_bfloat16", "openvino_int8", "ctranslate2_int8")


@dataclass(frozen=True)
class Case:
    model: str
    bundles: tuple[str, ...]
    """The first is in float32, and the others' outputs are compared with its."""
    peers: tuple[str, ...] = ()
    sets: tuple[str, ...] = tuple(_TIMED)
    takes_pairs: bool = False
    is_slow: bool = False
    """A pass takes seconds, so few are made."""
    lengths: tuple[int, ...] = ()
    """In place of `sets`: one text of each of these lengths, each in a fresh process."""

    @property
    def name(self) -> str:
        return Path(self.model).name

    def bundle(self, kind: str, texts: Texts, work: Path, quality: float, trials: int | None) -> Path:
        """Tuned for one thread, unless `work` has it already. Its job is beside it, with the wall time.

        A mix starts from an empty database. The single precisions share one, and so one import of the model.
        """
        path = work / f"{self.name}-{quality if kind == MIX else kind}.ragtune"
        if not path.exists():
            given = write_bytes(work / f"{self.name}-texts.json", json.dumps(texts.untimed).encode())
            flags = {"texts": given, "trials": trials} | ({"quality": quality} if kind == MIX else {"precision": kind})
            home = path.with_suffix(".home") if kind == MIX else work / f"{self.name}.home"
            tuned = run_job("model", self.model, path, home, flags)
            path.with_suffix(".json").write_text(json.dumps(tuned.job | {"wall_seconds": tuned.wall_seconds}))
        return path

    def onnx_file(self, work: Path) -> str:
        if self.model == MINILM:
            return minilm_onnx()
        path = work / "peers" / self.name / "model.onnx"
        if not path.exists():
            subprocess.run([sys.executable, "-m", "benchmarks.models.export", self.model, path], check=True)
        return str(path)


@dataclass(frozen=True)
class Texts:
    timed: dict[str, list[Entry]]
    """By the name of their set."""
    untimed: list[Entry]
    """All the others, shuffled. Bundles are tuned on them, and peers calibrated."""


def read_texts(folder: Path, as_pairs: bool) -> Texts:
    """A pair is a question with another question, or with a passage."""
    rng, timed, untimed, sets = np.random.default_rng(0), {}, [], {}
    for name, file in zip(_TIMED, ("queries.jsonl", "corpus.jsonl"), strict=True):
        entries = list(dict.fromkeys(parse_texts(read_bytes(folder / file), file, ["text"]).texts))
        sets[name] = [entries[at] for at in rng.permutation(len(entries))]
    for name, entries in sets.items():
        if as_pairs:
            questions = rng.integers(len(sets["sentences"]), size=len(entries))
            entries = [sets["sentences"][at] + entry for at, entry in zip(questions, entries, strict=True)]
        timed[name] = entries[: _TIMED[name]]
        untimed += entries[_TIMED[name] :]
    return Texts(timed, [untimed[at] for at in rng.permutation(len(untimed))])


CASES = {
    "minilm": Case(MINILM, (*SINGLE_PRECISIONS, MIX), (*_FLOAT32_PEERS, "ctranslate2", *_CHEAPER_PEERS)),
    "roberta_mix": Case("FacebookAI/roberta-base", (*SINGLE_PRECISIONS, MIX), is_slow=True),
    "modernbert_mix": Case(MODERNBERT, (*SINGLE_PRECISIONS, MIX), is_slow=True),
    "reranker": Case(
        "cross-encoder/ms-marco-MiniLM-L6-v2", ("float32",), (*_FLOAT32_PEERS, "ctranslate2"), takes_pairs=True
    ),
    "modernbert": Case(MODERNBERT, ("float32",), _FLOAT32_PEERS, sets=("passages",), is_slow=True),
    "modernbert_long": Case(MODERNBERT, ("float32",), _FLOAT32_PEERS, sets=(), lengths=(2048, 4096, 8192)),
}
