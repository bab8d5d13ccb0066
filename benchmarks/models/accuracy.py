"""How close MiniLM's sentence embeddings stay to the original's at each precision, on real sentences."""

from __future__ import annotations

import re
from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np

import ragtune
from benchmarks.models.cases import CASES, MINILM, minilm_onnx
from measure.bench.peers.models.onnx_runtime import optimised_file
from measure.bench.peers.models.original import Original
from measure.bench.peers.onnx_graph import open_session


def real_sentences(count: int) -> list[str]:
    """From the language reference that comes with Python."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;'-]{20,400}\.", text)))
    return found[:: max(1, len(found) // count)][:count]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("work", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--sentences", "count", type=click.IntRange(min=1), default=256, show_default=True)
def main(folder: Path, work: Path, count: int) -> None:
    names = ("minilm", "minilm_bfloat16", "minilm_int8")
    bundles = {name: CASES[name].bundle(folder, work, 0) for name in names}
    from sentence_transformers import SentenceTransformer

    sentences, original = real_sentences(count), SentenceTransformer(MINILM, device="cpu")
    expected = original.encode(sentences)
    found = {name: ragtune.load(path).embed(sentences) for name, path in bundles.items()}
    # One sentence at a time is ONNX Runtime's most accurate way, since it has one scale for all the tokens of a call.
    session = open_session(optimised_file(Original(minilm_onnx()), int8=True)[0], 1)
    tokens = [dict(original.tokenizer([sentence], return_tensors="np")) for sentence in sentences]
    found["onnxruntime_int8"] = np.array([session.run(None, each)[0][0].mean(0) for each in tokens])
    click.echo(f"| {len(sentences)} sentences | Mean cosine | Least cosine | Largest difference |\n|---|--:|--:|--:|")
    for name, vectors in found.items():
        vectors = vectors / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
        cosines = (vectors * expected).sum(1) / np.linalg.norm(expected.astype(np.float64), axis=1)
        click.echo(f"| `{name}` | {cosines.mean():.5f} | {cosines.min():.5f} | {abs(vectors - expected).max():.0e} |")


if __name__ == "__main__":
    main()
