"""Tiny models for each method that takes text, and what the original libraries answer for them.

PyTorch must not share a process with TVM, so `make_text_answers.py` runs as a child, once for the whole test session.
"""

import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path

TEXTS = [
    "The cat sat.",
    "",
    "  Spaces around, and UPPER case!  ",
    "Café 東京 🙂 [SEP] <pad> x",
    "a long text that is cut off " * 30,
    "a",
]
QUERY = "the cat?"
SENTENCES = [
    "My name is Wolfgang Amadeus Schmidt, and I live in São Paulo.",
    "Hugging Face Inc. opened an office in New York's Brooklyn 🙂, said 東京 University.",
    "What a dull, lifeless film.",
    "A warm and funny story that I would gladly see again.",
    "",
]
PAIRS = [(QUERY, text) for text in TEXTS]
EMBED_OPTIONS = [
    {},
    {"prompt": "a cat: "},
    {"prompt": ""},
    {"prompt_name": "query"},
    {"dimensions": 5},
    {"prompt_name": "document", "dimensions": 7, "normalize": True},
]
REAL = {
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "ner": "dslim/bert-base-NER",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def made(tmp_path_factory, part):
    """The folder with the models and answers of one part: "usual" or "full"."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"text-answers-{part}"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            command = [sys.executable, "-m", "tests.support.make_text_answers", folder, part]
            child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=1200)
            assert child.returncode == 0, child.stderr[-4000:]
            (folder / "done").touch()
    return folder


def answers(folder, name):
    return json.loads((folder / f"{name}.json").read_text())
