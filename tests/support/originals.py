"""Models for the front ends' tests, and what transformers and sentence-transformers make of them.

PyTorch must not share a process with TVM, so `make_originals.py` runs as a child, once for the whole test session.
"""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

TEXTS = [
    "The cat sat.",
    "",
    "  Spaces around, and UPPER case!  ",
    "Café naïve 東京 🙂 [SEP] <pad> x",
    "a long text that is cut off " * 60,
    "a",
]
PAIRS = [
    ("the cat?", "A cat sat on a mat."),
    ("", "only a passage"),
    ("only a query", ""),
    ("short", "a long passage that is cut off " * 90),
    ("a long query that is cut off " * 90, "short"),
    ("both are long " * 101, "and both are cut off " * 77),
]
REAL = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "ms-marco": "cross-encoder/ms-marco-MiniLM-L6-v2"}

# A maker in make_exports.py, and its arguments. The exporter that is built on torch.export takes seconds a model.
EXPORTS = {
    "usual": [
        *(f"hf_script_{family}_eager" for family in ("bert", "distilbert", "roberta", "mpnet")),
        *(f"hf_script17_{name}_sdpa" for name in ("bert", "distilbert", "roberta", "bert-cross")),
        "hf_fixed_roberta_sdpa",
        "sentence_script17_modules",
        "encoder_script17_batch",
        "encoder_fixed_sequence",
        "fused_script",
        "rotary_script17",
        "keras_dynamic",
    ],
    "full": [
        *(f"hf_dynamo_{family}_eager" for family in ("bert", "mpnet")),
        *(f"hf_dynamo_{name}_sdpa" for name in ("distilbert", "roberta", "bert-cross")),
        "hf_dynamo23_bert_sdpa",
        "sentence_dynamo_modules",
        "encoder_dynamo_batch",
        "encoder_dynamo_sequence",
        "fused_dynamo",
        "rotary_dynamo",
        "keras_fixed",
    ],
}


def made(tmp_path_factory, part, maker="make_originals"):
    """The folder with the models of one part, such as "usual". Under xdist, the first worker to ask makes it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"{maker}-{part}"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            command = [sys.executable, "-m", f"tests.support.{maker}", folder, part]
            child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=1200)
            assert child.returncode == 0, child.stderr[-4000:]
            (folder / "done").touch()
    return folder


def recorded(folder, name):
    """The packed inputs that the original was given, and its outputs."""
    with np.load(folder / f"{name}.npz") as arrays:
        inputs = {key.removeprefix("in."): arrays[key] for key in arrays if key.startswith("in.")}
        return inputs, {key: arrays[key] for key in arrays if not key.startswith("in.")}
