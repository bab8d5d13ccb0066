"""`ragtune costmodel`"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from contextlib import closing

import click

from db import costmodels
from db.models import CostModel
from ragtune import Client
from ragtune.records import Record
from service.cli.connect import with_client
from service.cli.output import json_option, print_json, print_table
from service.context import Service
from service.costmodels import learning
from service.costmodels.examples import FEWEST_TRIALS
from service.costmodels.report import VersionView
from service.settings import Settings

_REGRETS = ("top_1_regret", "top_8_regret", "default_regret")


@click.group()
def costmodel() -> None:
    """See how well the cost model ranks, or train it now."""


@costmodel.command("report")
@with_client
def show_report(client: Client, as_json: bool) -> None:
    """Show rank correlation and top-k regret on workloads that the model never saw.

    A regret is how much longer than the workload's fastest trial the best of the model's top k takes.
    """
    models = client.cost_models()
    if as_json:
        print_json(models)
        return
    for number, model in enumerate(models):
        names = {"prior": "the prior that ships", "trained": f"version {model.version}", "none": "no model"}
        if number:
            click.echo()
        click.echo(f"The {model.backend} back end uses {names[model.in_use]}.")
        _print_grades("Held out when it was trained", model.held_out)
        _print_grades("Tuned here since", model.tuned_since)
        if model.versions:
            click.echo("\nVersions, by rank correlation on held-out workloads:")
            rows = [
                (v.version, v.state, v.workloads, v.trials, *_correlations(v), v.created_at[:10])
                for v in model.versions
            ]
            print_table([("VERSION", "STATE", "WORKLOADS", "TRIALS", "ITS OWN", "INCUMBENT'S", "TRAINED"), *rows])


@costmodel.command()
@json_option
def train(as_json: bool) -> None:
    """Train on the history now, as the search process does in the background.

    It uses the service's database directly. The new version is promoted only if it ranks held-out workloads better.
    """
    trained = {}
    with closing(Service(Settings.from_environment())) as service:
        service.migrate()
        with service.read() as session:
            backends = costmodels.backends(session)
        for backend in backends:
            learning.retire_tainted(service, backend)
            if version := learning.learn(service, backend):
                with service.read() as session:
                    row = session.get_one(CostModel, (backend, version))
                    trained[backend] = Record(VersionView.of(row).model_dump(mode="json"))
    if as_json:
        print_json(trained)
        return
    for backend, view in trained.items():
        new, old = _correlations(view)
        click.echo(f"{backend}: version {view.version} is {view.state}, with rank correlation {new} against {old}")
    if not trained:
        click.echo(
            f"Nothing was trained: that takes {learning.FEWEST_NEW_WORKLOADS} workloads that the model has not seen, "
            f"each with {FEWEST_TRIALS} trials on a real board."
        )


def _correlations(version: Record) -> tuple[str, str]:
    return f"{version.rank_correlation:.2f}", f"{version.incumbent_rank_correlation:.2f}"


def _print_grades(title: str, grades: Sequence[Record]) -> None:
    if not grades:
        return
    medians = {name: statistics.median(each[name] for each in grades) for name in ("rank_correlation", *_REGRETS)}
    rows = [
        (
            each["workload"][:12],
            each["label"],
            each["trials"],
            f"{each['rank_correlation']:.2f}",
            *(f"{each[name]:.1%}" for name in _REGRETS),
        )
        for each in (*grades, {"workload": "median", "label": "", "trials": "", **medians})
    ]
    click.echo(f"\n{title}:")
    print_table([("WORKLOAD", "", "TRIALS", "RANK CORRELATION", "TOP-1 REGRET", "TOP-8", "THE DEFAULT'S"), *rows])
