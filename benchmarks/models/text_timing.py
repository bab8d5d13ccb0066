"""The child that times a case on real text. It reads a request as JSON, and writes its answer to the file named.

Tokenising is untimed for everyone, and so are the peers' sorting, padding and pooling. A bundle's pooling is timed.
"""

from __future__ import annotations

import functools
import json
import logging
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from measure import cores
from measure.bench.implementation import Prepared, interleaved, of_engine
from measure.bench.layouts import BatchLayout, RaggedBatch
from measure.bench.model_layouts import best_layout, in_layout, middle
from measure.bench.peers import models as peers
from measure.bench.peers.engine import Engine
from measure.bench.peers.models.original import Original, Unsupported
from ragtune import load_model
from ragtune.runtime.arrays import Array

Tokens = Sequence[Mapping[str, Sequence[int]]]
"""Each text's inputs, by name."""

_WARMING_TOKENS = 128


def packed(tokens: Tokens) -> RaggedBatch:
    arrays = {name: np.concatenate([each[name] for each in tokens]).astype(np.int64) for name in tokens[0]}
    return RaggedBatch(arrays, np.cumsum([0, *(len(each["input_ids"]) for each in tokens)]))


def open_peer(library: str, request: dict[str, Any]) -> Engine:
    calibration = request["calibration"]
    samples = BatchLayout("loop").split(packed(calibration)) if calibration else []
    source = request["peers"][library]
    return peers.engine(library, Original(source, request["threads"], Path(request["cache"]), samples))


def of_bundle(model: Any, batch: RaggedBatch) -> Prepared:
    call = functools.partial(model, output=model.manifest.text.main_output, **batch.arguments)
    return Prepared([call], lambda outputs: [outputs[0].ravel()])


def rows_of(output: Array, batch: RaggedBatch, by_token: bool) -> Array:
    """A row for each text: its scores, or the mean of its tokens."""
    if not by_token:
        return output.reshape(len(batch.lengths), -1)
    return np.add.reduceat(output.reshape(batch.offsets[-1], -1), batch.offsets[:-1]) / batch.lengths[:, None]


def in_turns(request: dict[str, Any]) -> dict[str, Any]:
    """For each set of texts, and each bundle and peer: its seconds, its output, and how it ran."""
    threads, by_token, is_slow = request["threads"], not request["gives_scores"], request["is_slow"]
    models = {name: load_model(path, threads) for name, path in request["bundles"].items()}
    engines, answer = {}, {}
    for library in request["peers"]:
        try:
            engines[library] = open_peer(library, request)
        except Unsupported as reason:
            print(f"{library} is left out: {reason}", file=sys.stderr)
    with cores.reserve(threads):
        for name, tokens in request["sets"].items():
            batch = packed(tokens)
            prepared = {side: of_bundle(model, batch) for side, model in models.items()}
            found: dict[str, dict[str, Any]] = {side: {"how": "bundle"} for side in models}
            for library, engine in engines.items():
                sample = middle(batch, fewest=4) if is_slow else batch
                layout = best_layout(engine, sample, passes=1 if is_slow else 2)
                prepared[library] = in_layout(engine, layout, by_token)(batch)
                found[library] = {"how": f"{layout.name}, {engine.name}{layout.setting}"}
            for side, each in prepared.items():  # This also pays for new memory, so that no timed pass does.
                found[side]["rows"] = rows_of(each.output()[0], batch, by_token and side in engines).tolist()
            times = interleaved([[each] for each in prepared.values()], 0.0, request["passes"])
            answer[name] = {
                side: found[side] | {"seconds": one.seconds} for side, one in zip(found, times, strict=True)
            }
    return answer


def alone(request: dict[str, Any]) -> dict[str, Any]:
    """One bundle or peer on one long text, once, with the peak memory of this process."""
    [tokens], [side] = request["sets"].values(), [*request["bundles"], *request["peers"]]
    if request["bundles"]:
        implementation = functools.partial(of_bundle, load_model(request["bundles"][side], request["threads"]))
    else:
        implementation = of_engine(open_peer(side, request), BatchLayout("loop"))
    batch = packed(tokens)
    with cores.reserve(request["threads"]):
        implementation(packed([{name: values[:_WARMING_TOKENS] for name, values in tokens[0].items()}]))()
        prepared, started = implementation(batch), time.perf_counter()
        outputs = prepared()
        seconds = time.perf_counter() - started
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    rows = rows_of(prepared.join(outputs)[0], batch, by_token=bool(request["peers"]))
    return {"seconds": seconds, "megabytes": int(peak.split()[1]) * 1024 / 1e6, "rows": rows.tolist()}


def convert(request: dict[str, Any]) -> dict[str, Any]:
    """Fill the cache, so that no process whose memory is measured has to."""
    for library in request["peers"]:
        try:
            open_peer(library, request)
        except Unsupported:
            continue
    return {}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    task = {"in_turns": in_turns, "alone": alone, "convert": convert}[sys.argv[1]]
    Path(sys.argv[2]).write_text(json.dumps(task(json.load(sys.stdin))))
