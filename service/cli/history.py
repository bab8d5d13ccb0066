"""`ragtune export`, `ragtune import` and `ragtune prune`"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import click

from ragtune import files
from ragtune.errors import InputError
from ragtune.limits import MAX_THREADS
from service.cli.connect import connected, server_options
from service.cli.output import json_option, note, print_json

_SKIPPED = {
    "skipped_trials": "skipped {:,} trial(s) that were pruned here",
    "skipped_changes": "skipped {:,} pin(s), promotion(s) or rollback(s), as other changes were made here",
}
_TYPED = click.core.ParameterSource.COMMANDLINE
_BUNDLE_FORMS = {"--c": ("--threads", "--device"), "--source": ("--server", "--token", "--ca-file")}
"""The other options that each takes. Scripts written for release 0.1.0 may name a service beside --source."""
_DAYS = {"": 1.0, "d": 1.0, "w": 7.0, "h": 1 / 24, "m": 1 / 1440, "s": 1 / 86_400}


@click.command("export")
@click.argument("bundle", required=False)
@click.option("--source", metavar="DIR", type=click.Path(file_okay=False, path_type=Path), help="For BUNDLE's source.")
@click.option(
    "--c",
    "c_folder",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="For BUNDLE as a C library.",
)
@click.option("--threads", type=click.IntRange(1, MAX_THREADS), help="With --c: threads to run on.")
@click.option("--device", metavar="CLASS", help="With --c: the device class whose library to take.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="A file; one named *.gz is packed.")
@click.option("--format", "kind", type=click.Choice(["jsonl", "csv"]), help="jsonl, unless --out is named *.csv.")
@click.option("--workload", "hashes", metavar="HASH", multiple=True, help="Only this workload's jobs. It repeats.")
@click.option("--job", metavar="JOB", help="Only this job.")
@server_options
@json_option
def export_history(
    bundle: str | None,
    source: Path | None,
    c_folder: Path | None,
    threads: int | None,
    device: str | None,
    out: Path | None,
    kind: str | None,
    hashes: Sequence[str],
    job: str | None,
    server: str | None,
    token: str | None,
    as_json: bool,
) -> None:
    """Write history as JSON lines that `import` reads, or trials as CSV, to --out or standard output.

    With BUNDLE and --c, write a C header, a shared library and an example instead.
    With BUNDLE and --source, write its GPU kernels' source and launch plan, or its FPGA design.
    """
    _check_form(bundle)
    if bundle is not None:
        written = _export_bundle(bundle, source, c_folder, threads, device)
        if as_json:
            print_json({"files": written})
        else:
            click.echo("\n".join(written))
        return
    if as_json and not out:
        raise InputError("--json describes the file that was written: name one with --out")
    with connected(server, token) as (client, _):
        if out is None:
            click.echo(client.history(format=kind or "jsonl", workload_hashes=hashes, job=job or None), nl=False)
            return
        saved = client.export_history(out, format=kind, workload_hashes=hashes, job=job or None)
    if as_json:
        print_json(saved)
    else:
        note(f"wrote {out}")


def _check_form(bundle: str | None) -> None:
    """`export` has three forms. Settings in the environment do not count, as they are there for other commands."""
    context = click.get_current_context()
    typed = (one for one in context.command.params if context.get_parameter_source(one.name or "") is _TYPED)
    given = [option.opts[0] for option in typed if isinstance(option, click.Option) and option.name != "as_json"]
    form = next((name for name in _BUNDLE_FORMS if name in given), None)
    if form is None and bundle is not None:
        raise InputError("BUNDLE and either --c DIR or --source DIR go together; history is written to --out FILE")
    if form is None:
        if stray := [name for name in given if name in _BUNDLE_FORMS["--c"]]:
            raise InputError(f"{stray[0]} is for `export BUNDLE --c DIR`, and not for an export of history")
    elif bundle is None:
        raise InputError(f"BUNDLE and {form} DIR go together: name the bundle")
    elif stray := [name for name in given if name != form and name not in _BUNDLE_FORMS[form]]:
        raise InputError(f"BUNDLE and {form} DIR go together, and without {' or '.join(stray)}")


def _export_bundle(
    bundle: str, source: Path | None, c_folder: Path | None, threads: int | None, device: str | None
) -> list[str]:
    if source is not None:
        from service.cli.source import write_sources

        return write_sources(bundle, source)
    from ragtune.integrations.c import export

    assert c_folder is not None
    return [str(path) for path in export(bundle, c_folder, threads=threads, device_class=device)]


@click.command("import")
@click.argument("path", metavar="FILE")
@server_options
@json_option
def import_history(path: str, server: str | None, token: str | None, as_json: bool) -> None:
    """Add an export's jobs, trials and bests. What is there already is left as it is.

    A history holds native code, which the service will serve: import only one that you trust.
    """
    history = files.read_bytes(path)
    with connected(server, token) as (client, _):
        added = client.import_history(history, files.display_name(path))
    if as_json:
        print_json(added)
        return
    skipped = [text.format(count) for field, text in _SKIPPED.items() if (count := added.pop(field, 0))]
    counts = ", ".join(f"{what} {count:,}" for what, count in added.items() if count)
    nothing = "added nothing" if skipped else "added nothing: all of it is there"
    click.echo("\n".join([f"added: {counts}" if counts else nothing, *skipped]))


def _days(_: click.Context, __: click.Parameter, text: str) -> float:
    if found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([wdhms]?)", text.strip()):
        return float(found[1]) * _DAYS[found[2]]
    raise InputError(f"--older-than takes an age such as 30d, 2w, 12h or 5m (minutes), not {text!r}")


@click.command()
@click.option(
    "--older-than", "days", metavar="AGE", required=True, callback=_days, help="Since the job ended: 30d, 12h."
)
@click.option("--keep-trials", is_flag=True, help="Delete only their binaries, so that searches still learn from them.")
@click.option("--dry-run", is_flag=True, help="Count, and delete nothing.")
@server_options
@json_option
def prune(days: float, keep_trials: bool, dry_run: bool, server: str | None, token: str | None, as_json: bool) -> None:
    """Delete old trials and binaries. Every best, past or present, and each job's result stay."""
    with connected(server, token) as (client, _):
        pruned = client.prune(days, keep_trials=keep_trials, dry_run=dry_run, details=True)
    if jobs := pruned["skipped_jobs"]:
        note(f"{len(jobs)} old jobs are left alone, since their operators are being tuned: {', '.join(jobs)}")
    amounts = f"{pruned['trials']:,} trials and {pruned['binaries']:,} binaries ({pruned['bytes'] / 2**20:,.1f} MiB)"
    if models := [f"{model['name']} ({model['digest'][:8]})" for model in pruned["deleted_models"]]:
        amounts += f", among them the weights of {len(models)} unused model(s): {', '.join(models)}"
    if as_json:
        print_json(pruned)
    else:
        click.echo(f"{'would delete' if dry_run else 'deleted'} {amounts}")
