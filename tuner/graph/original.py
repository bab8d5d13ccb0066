"""Running a model as its own framework does: padded and masked."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from tuner.graph import token_check
from tuner.graph.architectures.base import VOCABULARY_LOGITS
from tuner.graph.evaluate import evaluate
from tuner.graph.frontends import Imported, sentence, weights
from tuner.graph.frontends.config import read_config
from tuner.graph.frontends.files import Files, join, open_upload
from tuner.graph.frontends.huggingface import head_of
from tuner.graph.frontends.sources import find_onnx
from tuner.graph.ir import Graph, Node, prune
from tuner.graph.passes import run_passes

_CHILD_SECONDS = 900


def run_original(upload: Path, imported: Imported, inputs: Mapping[str, Array]) -> tuple[str, dict[str, Array]]:
    """The name of what was run, and every output on the real tokens. It compares the tokenizers on the way."""
    has_transformers = bool(importlib.util.find_spec("transformers"))
    with open_upload(upload) as files, tempfile.TemporaryDirectory(prefix="ragtune-original-") as scratch:
        root, ours = Path(scratch), imported.tokenizer if has_transformers else None
        compares = ours is not None and token_check.prepare(files, ours, root / "tokenizer")
        if name := find_onnx(files):
            from tuner.graph.original_onnx import run_onnx

            reference, outputs = run_onnx(files, name, imported.graph, inputs)
        elif has_transformers and importlib.util.find_spec("torch"):
            reference, outputs = _run_transformers(files, inputs, root)
        else:
            absent = "PyTorch" if has_transformers else "transformers"
            reference = f"the unoptimised graph in float64 NumPy ({absent} is not installed)"
            outputs = evaluate(imported.graph, inputs, inputs["offsets"])
        if ours and compares:
            if not (root / "tokenizer/tokens.json").exists():
                _in_a_child(root)
            reference += token_check.compare(ours, root / "tokenizer")
    if lacking := [name for name in imported.graph.outputs if name not in outputs]:
        outputs |= _tail(run_passes(imported.graph, until="remove_padding"), lacking, inputs, outputs)
        pooled = lacking == [sentence.EMBEDDING]
        reference += ", pooled in float64 NumPy" if pooled else f", with {' and '.join(lacking)} in float64 NumPy"
    return reference, {name: outputs[name] for name in imported.graph.outputs}


def _tail(
    graph: Graph, wanted: Sequence[str], inputs: Mapping[str, Array], given: Mapping[str, Array]
) -> dict[str, Array]:
    """Outputs that the original lacks: the graph's last steps, on the values that the original has `given`."""
    values = {VOCABULARY_LOGITS: VOCABULARY_LOGITS} | graph.output_values()
    known = {values[name]: array for name, array in given.items() if values.get(name) in graph.types}
    nodes = [node for node in graph.nodes if node.name not in known and node.name != graph.result]
    tail = replace(
        graph,
        inputs={**graph.inputs, **{name: graph.types[name] for name in known}},
        nodes=(*nodes, Node(graph.result, "tuple", tuple(values[name] for name in wanted), {})),
        outputs=tuple(wanted),
    )
    return evaluate(prune(tail), {**inputs, **known}, inputs["offsets"])


def prepare(files: Files, inputs: Mapping[str, Array], root: Path) -> tuple[str, str]:
    """Write what the child reads, which is only the weights and plain settings. Gives the model's type and head."""
    folder = sentence.encoder_folder(files)
    config = read_config(files, folder)
    (root / "config.json").write_bytes(files.read(join(folder, "config.json")))
    shards = [name for name in weights.weight_files(files, folder) if name.endswith(".safetensors")]
    for number, name in enumerate(shards):
        with files.open(name) as source, (root / f"{number}.safetensors").open("wb") as copy:
            shutil.copyfileobj(source, copy)
    np.savez(root / "inputs.npz", allow_pickle=False, **inputs)
    # A causal reranker's logits are a few of one token's, so they come from the bare model's last hidden state.
    head = head_of(files, config)
    return config.model_type, head if head in config.heads else ""


def _run_transformers(files: Files, inputs: Mapping[str, Array], root: Path) -> tuple[str, dict[str, Array]]:
    model_type, head = prepare(files, inputs, root)
    reference = _in_a_child(root, model_type, head).splitlines()[-1]
    with np.load(root / "outputs.npz") as arrays:
        outputs = dict(arrays)
    if head == "MaskedLM":
        outputs[VOCABULARY_LOGITS] = outputs.pop("logits")
    return reference, outputs


def _in_a_child(root: Path, *model: str) -> str:
    """PyTorch must not share a process with TVM."""
    script = Path(__file__).with_name("original_transformers.py")
    try:
        child = subprocess.run(
            [sys.executable, "-P", str(script), str(root), *model],
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_CHILD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"transformers did not run the original within {_CHILD_SECONDS} s") from None
    if child.returncode:
        reason = (child.stderr.strip().splitlines() or [f"exit status {child.returncode}"])[-1]
        raise InputError(f"transformers could not run the original: {reason[:500]}")
    return child.stdout
