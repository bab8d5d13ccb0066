"""The models of the benchmark, and their bundles."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.command import run_job

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TUNED_ON = "mnli.txt"
"""Each bundle is tuned on this file alone, for 32 sequences and one thread, and is timed on everything."""

# The sizes of the encoder in CoRa's paper, with random weights, and a small vocabulary since the paper's has none.
_WRITE_CORA = """
import sys, torch, transformers
torch.manual_seed(0)
sizes = dict(num_hidden_layers=6, hidden_size=512, num_attention_heads=8, intermediate_size=2048, vocab_size=1000)
transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(sys.argv[1])
"""


@dataclass(frozen=True)
class Case:
    model: str
    peers: tuple[str, ...]
    precision: str = "float32"
    batch_size: int = 32

    def source(self, work: Path) -> str:
        if self.model == MINILM:
            return MINILM
        if not (work / self.model).exists():
            subprocess.run([sys.executable, "-c", _WRITE_CORA, work / self.model], check=True, capture_output=True)
        return str(work / self.model)

    def originals(self, work: Path) -> list[str]:
        """What the peers run."""
        return [self.source(work) if peer == "pytorch" else minilm_onnx() for peer in self.peers]

    def bundle(self, folder: Path, work: Path, trials: int | None) -> Path:
        """Tuned from an empty database, unless `work` has it already. Its job is beside it, with the wall time."""
        path = work / f"{Path(self.model).name}-{self.precision}.ragtune"
        if not path.exists():
            flags = {"lengths": folder / TUNED_ON, "precision": self.precision, "trials": trials}
            tuned = run_job("model", self.source(work), path, path.with_suffix(".home"), flags)
            path.with_suffix(".json").write_text(json.dumps(tuned.job | {"wall_seconds": tuned.wall_seconds}))
        return path


def minilm_onnx() -> str:
    """An export whose attention ONNX Runtime's optimiser recognises."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


CASES = {
    "minilm": Case(MINILM, ("pytorch", "onnxruntime")),
    "minilm_bfloat16": Case(MINILM, ("onnxruntime",), "bfloat16"),
    "minilm_int8": Case(MINILM, ("onnxruntime",), "int8"),
    "minilm_single": Case(MINILM, ("onnxruntime",), batch_size=1),
    "cora_32": Case("cora", ("pytorch",)),
    "cora_128": Case("cora", ("pytorch",), batch_size=128),
}
