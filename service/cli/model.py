"""`ragtune model`"""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ragtune import Workload, files
from ragtune.calibration import Samples, parse_samples
from ragtune.errors import InputError
from service.cli.backends import backend_option
from service.cli.connect import connected, server_options
from service.cli.following import run_job
from service.cli.job_options import job_options
from service.cli.output import json_option, note, out_option
from service.cli.signals import StopRequest
from service.cli.workload_options import check_columns, load_lengths, parse_columns, shape_options, with_batch_size
from service.models.importer import compile_model
from tuner.backends import backend_of, model_devices
from tuner.graph.compiler import PRECISIONS
from tuner.graph.drawing import as_dot, as_text
from tuner.graph.frontends import import_model
from tuner.graph.frontends.sources import gather_source
from tuner.graph.ir import Graph

_SENTENCES = {"distribution": {"name": "lognormal", "median": 32, "sigma": 0.6, "max": 128}}


@click.command()
@click.argument("name", metavar="MODEL")
@shape_options
@click.option("--precision", type=click.Choice(PRECISIONS), default="float32", help="Permit cheaper arithmetic.")
@click.option("--calibration", metavar="FILE", help="Samples from which int8 picks its scales: texts, or an .npz file.")
@click.option(
    "--dump-passes",
    metavar="[FOLDER]",
    is_flag=False,
    flag_value="-",
    help="Print the graph after each pass; or write each there, as text and as DOT.",
)
@job_options
@backend_option
@out_option
@server_options
@json_option
def model(
    name: str,
    lengths: str | None,
    columns: Sequence[str],
    batch_size: str | None,
    precision: str,
    calibration: str | None,
    dump_passes: str | None,
    backend: str | None,
    out: Path | None,
    server: str | None,
    token: str | None,
    as_json: bool,
    **request: Any,
) -> None:
    """Compile and tune a whole model. MODEL is a Hugging Face name, a folder or an .onnx file.

    The budget is for all of its kernels together: 192 trials, if none is given. What is stored counts towards it.
    Ctrl-C stops the search and keeps the best model that has been checked.
    """
    if calibration and precision != "int8":
        raise InputError("--calibration picks scales for int8: add --precision int8")
    accelerator = _accelerator(backend, precision)
    data = files.read_bytes(calibration) if calibration else b""
    samples = parse_samples(data, files.display_name(calibration)) if calibration else None
    operator = {"kind": "model", "digest": "0" * 64, "precision": precision, "calibration": samples and samples.digest}
    operator["accelerator"] = accelerator
    shapes = Workload(operator=operator, shapes=_shapes(lengths, columns, batch_size)).shapes.to_json()
    source = gather_source(name)
    if dump_passes:
        _dump(source, operator, samples, dump_passes, as_json)
    with connected(server, token, tuning=True, backend=backend, cpu_too=bool(accelerator)) as (client, stack):
        note(f"importing {name}")
        uploaded = client.upload_model(source, name=Path(name).resolve().name if Path(name).exists() else name)
        del source
        more = {"calibration": client.calibrate(uploaded.digest, data).layers} if samples else {}
        workload = Workload(operator=operator | {"digest": uploaded.digest}, shapes=shapes)
        run_job(client, stack, StopRequest(), workload, request, backend, uploaded.name, out, as_json, **more)


def _accelerator(device: str | None, precision: str) -> str | None:
    """The back end that takes some of the layers. None for a device that runs them all."""
    if device is None or (backend := backend_of(device)).hosts_models:
        return None
    if (accelerator := backend.accelerator) is None:
        raise InputError(f"whole models run on {model_devices()}, not on {device}")
    if precision != accelerator.precision:
        needed = accelerator.precision
        raise InputError(f"{accelerator.noun} computes in {needed}: add --precision {needed}")
    return backend.local_target(device).backend


def _shapes(lengths: str | None, columns: Sequence[str], batch_size: str | None) -> dict[str, Any]:
    check_columns(lengths, columns)
    if lengths is None:
        note("no --lengths were given, so it is tuned for sentences: a median of 32 tokens, and at most 128")
    return with_batch_size(
        _SENTENCES if lengths is None else load_lengths(lengths, parse_columns(columns)).shapes, batch_size
    )


def _dump(source: bytes, operator: dict[str, Any], samples: Samples | None, folder: str, as_json: bool) -> None:
    """Each step is shown as it ends, so that a pass which refuses the model leaves those before it."""
    names: list[str] = []

    def watch(name: str, graph: Graph) -> None:
        names.append(f"{len(names):02}-{name}")
        if folder == "-":
            click.echo(f"=== {names[-1]}\n{as_text(graph)}", err=as_json)
            return
        files.write_bytes(Path(folder, f"{names[-1]}.txt"), as_text(graph).encode())
        files.write_bytes(Path(folder, f"{names[-1]}.dot"), as_dot(graph).encode())

    if folder != "-":
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write the passes into {folder}: {error.strerror}") from None
    with tempfile.TemporaryDirectory() as scratch:
        compile_model(import_model(files.write_bytes(Path(scratch, "upload"), source)), operator, samples, watch)
    if folder != "-":
        note(f"wrote {', '.join(names)} to {folder}; draw one with: dot -Tsvg -O {Path(folder, names[-1])}.dot")
