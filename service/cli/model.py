"""`ragtune model`"""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ragtune import Workload, files
from ragtune.calibration import Samples, parse_samples
from ragtune.columns import ColumnError
from ragtune.errors import InputError
from ragtune.limits import FEWEST_TEXTS
from ragtune.texts import parse_texts
from service.cli.backends import backend_option
from service.cli.connect import connected, server_options
from service.cli.following import run_job
from service.cli.job_options import job_options
from service.cli.output import check_not_an_input, json_option, note, out_option
from service.cli.signals import StopRequest
from service.cli.workload_options import load_lengths, parse_columns, shape_options, with_batch_size
from service.models.importer import compile_model
from tuner.backends import backend_of
from tuner.graph.compiler import PRECISIONS
from tuner.graph.drawing import as_dot, as_text
from tuner.graph.frontends import import_model
from tuner.graph.frontends.sources import gather_to
from tuner.graph.ir import Graph

_SENTENCES = {"distribution": {"name": "lognormal", "median": 32, "sigma": 0.6, "max": 128}}


@click.command()
@click.argument("name", metavar="MODEL")
@shape_options
@click.option("--texts", metavar="FILE", help="Your texts: one a line, CSV, JSON, JSON lines or Parquet.")
@click.option("--quality", type=float, help="The least cosine to float32 on those texts, such as 0.999.")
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
    texts: str | None,
    quality: float | None,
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

    --texts gives the lengths, and int8's calibration. --column then names its column, and a second one makes pairs.
    With --quality, the search chooses each layer's precision.

    The budget is for all of its kernels together: 192 trials if none is given, or 48 with --quality.
    What is stored counts towards it.
    Ctrl-C stops the search and keeps the best model that has been checked.
    """
    check_not_an_input(out, name, lengths, texts, calibration)
    is_named = click.get_current_context().get_parameter_source("precision") is not ParameterSource.DEFAULT
    _check_options(texts, quality, precision if is_named else None, calibration, lengths, backend)
    accelerator = _accelerator(backend, precision)
    data = files.read_bytes(calibration) if calibration else b""
    samples = parse_samples(data, files.display_name(calibration)) if calibration else None
    corpus = _read_texts(texts, columns, quality) if texts is not None else None
    operator: dict[str, Any] = {"kind": "model", "digest": "0" * 64, "accelerator": accelerator}
    operator |= {"calibration": samples and samples.digest, "texts": corpus and corpus.digest}
    operator |= {"precision": precision} if quality is None else {"quality": quality}
    if backend and not accelerator and precision != "float32":
        operator["storage"] = backend_of(backend).model_storage
    shapes = _shapes(lengths, columns, has_texts=corpus is not None)
    # What is wrong with the options is said before the model is fetched.
    Workload(operator=operator, shapes=with_batch_size(shapes or _SENTENCES, batch_size))
    with tempfile.TemporaryDirectory(prefix="ragtune-model-") as scratch:
        source = Path(scratch, "upload")
        gather_to(name, source)
        if dump_passes:
            calibrating = samples or (corpus if precision == "int8" else None)
            _dump(source, operator | {"precision": precision}, calibrating, dump_passes, as_json)
        with connected(server, token, tuning=True, backend=backend, cpu_too=bool(accelerator)) as (client, stack):
            note(f"importing {name}")
            uploaded = client.upload_model(source, name=Path(name).resolve().name if Path(name).exists() else name)
            source.unlink()
            more = {"calibration": client.calibrate(uploaded.digest, data).layers} if samples else {}
            if corpus:
                sent = client.upload_texts(uploaded.digest, corpus.texts)
                operator["texts"], shapes = sent.digest, shapes or sent["shapes"]
            operator["digest"] = uploaded.digest
            workload = Workload(operator=operator, shapes=with_batch_size(shapes or _SENTENCES, batch_size))
            run_job(client, stack, StopRequest(), workload, request, backend, uploaded.name, out, as_json, **more)


def _check_options(
    texts: str | None,
    quality: float | None,
    precision: str | None,
    calibration: str | None,
    lengths: str | None,
    backend: str | None,
) -> None:
    if quality is not None:
        if texts is None:
            raise InputError("--quality is measured on your texts: add --texts FILE")
        if precision:
            raise InputError("with --quality, the search chooses each layer's precision: leave --precision out")
        if backend and (accelerator := backend_of(backend).accelerator):
            raise InputError(
                f"{accelerator.noun} computes only in {accelerator.precision}, so there is nothing for --quality to "
                f"choose: give --precision {accelerator.precision} in its place"
            )
    if texts is not None and calibration:
        raise InputError("--texts gives the calibration too: leave --calibration out")
    if calibration and precision != "int8":
        raise InputError("--calibration picks scales for int8: add --precision int8")
    if texts == lengths == "-":
        raise InputError("standard input can give the texts or the lengths, not both: put one in a file")


def _read_texts(path: str, columns: Sequence[str], quality: float | None) -> Samples:
    name = files.display_name(path)
    corpus = parse_texts(files.read_bytes(path), name, columns)
    noun = "pairs" if len(corpus.texts[0]) == 2 else "texts"
    if quality is not None and (different := len(set(corpus.texts))) < FEWEST_TEXTS:
        raise InputError(
            f"--quality needs at least {FEWEST_TEXTS} different {noun}, since some are held out to confirm it, and "
            f"{name} has {different}: give more (a few hundred are best), or name a --precision in place of --quality"
        )
    note(f"read {len(corpus.texts):,} {noun} from {name}, starting with {corpus.texts[0][0][:50]!r}")
    return corpus


def _accelerator(device: str | None, precision: str) -> str | None:
    """The back end that takes some of the layers. None for a device that runs them all."""
    if device is None or (accelerator := (backend := backend_of(device)).accelerator) is None:
        return None
    if precision != accelerator.precision:
        needed = accelerator.precision
        raise InputError(f"{accelerator.noun} computes in {needed}: add --precision {needed}")
    return backend.local_target(device).backend


def _shapes(lengths: str | None, columns: Sequence[str], has_texts: bool) -> dict[str, Any] | None:
    """Those of the --lengths file, if there is one."""
    if lengths is None:
        if columns and not has_texts:
            raise InputError("--column names a column of the --texts or --lengths file, and neither was given")
        if not has_texts:
            note("with no --texts or --lengths, it is tuned for sentences: a median of 32 tokens, and at most 128")
        return None
    if not has_texts:
        return load_lengths(lengths, parse_columns(columns)).shapes
    try:
        shapes = load_lengths(lengths, None).shapes
    except ColumnError as error:
        raise InputError(f"{error.cause}, and --column is for the --texts file: give a file of lengths alone") from None
    note("--lengths replaces the texts' own lengths" + (", and --column is for the --texts file" if columns else ""))
    return shapes


def _dump(source: Path, operator: dict[str, Any], samples: Samples | None, folder: str, as_json: bool) -> None:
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
    compile_model(import_model(source), operator, samples, watch)
    if folder != "-":
        note(f"wrote {', '.join(names)} to {folder}; draw one with: dot -Tsvg -O {Path(folder, names[-1])}.dot")
