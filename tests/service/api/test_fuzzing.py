"""Schemathesis on every route, the boards' and the dashboard's too, of a service that holds real rows."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import model_jobs as models
import pytest
from fastapi import FastAPI
from fuzzing import SEED
from stacks import fleet_only, one_stack

from service.api import boards
from service.app import create_app
from service.dashboard import form, jobs, pages, workloads

HIDDEN = [(boards, ""), (pages, ""), *((topic, "/v1/dashboard") for topic in (form, jobs, workloads))]
EXAMPLES = [
    json.loads((Path(__file__).parents[3] / "examples" / f"{name}.json").read_text())
    for name in ("paged_decoding", "mixture_of_experts", "segment_topk", "scatter_add", "int4_linear")
]
UPLOAD = "/v1/models"
"""Each body starts an importing process, so it gets few."""
CONFIG = """
[phases.coverage]
operation-ordering = "none"
extra-data-sources.responses = false
[phases.fuzzing]
extra-data-sources.responses = false
operation-ordering = "none"
"""
"""Ids from answers would include live jobs', whose event streams never end."""


def schema_of_every_route(service):
    app = create_app(service, reap=False)
    hidden = FastAPI()
    for topic, prefix in HIDDEN:
        for route in topic.router.routes:
            path = prefix + route.path.replace("{key}", "any")  # A page's script reads that part.
            hidden.add_api_route(path, route.endpoint, methods=[min(route.methods)])
    schema, more = app.openapi(), hidden.openapi()
    schema["paths"] |= more["paths"]
    schema["components"]["schemas"] |= more["components"]["schemas"]
    del schema["paths"]["/v1/events"]  # Its answer has no end. test_all_events.py and test_labels.py give it bad input.
    content = schema["paths"]["/v1/history"]["post"]["requestBody"]["content"]
    content["application/octet-stream"] = content.pop("application/x-ndjson")  # Schemathesis cannot write that.
    return schema


def mix_in(schema, known, bodies):
    """Made-up names would only get a 404, and so would test no route's own work."""
    for path, operations in schema["paths"].items():
        for operation in operations.values():
            for parameter in operation.get("parameters", []):
                is_token = path.startswith("/v1/tokens") and parameter["name"] == "id"
                values = known.get("token" if is_token else parameter["name"])
                if values and "array" in json.dumps(parameter["schema"]):
                    parameter["schema"] = {"type": "array", "items": {"anyOf": [{"enum": values}, {"type": "string"}]}}
                elif values:
                    parameter["schema"] = {"anyOf": [{"enum": values}, parameter["schema"]]}
            if path in bodies and (body := operation.get("requestBody", {}).get("content", {}).get("application/json")):
                body["schema"] = {"anyOf": [{"enum": bodies[path]}, body["schema"]]}
    for model, name in (("JobRequest", "workload"), ("TrialReport", "trial_id"), ("Choice", "trial")):
        fields = schema["components"]["schemas"][model]["properties"]
        fields[name] = {"anyOf": [{"enum": known[name]}, fields[name]]}


def fuzz(rig, folder, examples, phases, uploads=False):
    board, model = models.board(rig), models.upload(rig, layers=1)
    ended = [rig.tune(board, 2, labels={"team": "a"}), rig.tune(board, 2, lengths=(7, 90))]
    ended.append(models.tune(rig, board, model, 2))
    samples = [rig.workload(), {"operator": ended[-1].operator, "shapes": {"lengths": [3]}}, *EXAMPLES]
    rig.submit(2)
    rig.step()
    held = board.claim()
    known = {
        "id": [job.id for job in ended],
        "job": [job.id for job in ended],
        **{name: [job.workload_hash for job in ended] for name in ("hash", "workload_hash")},
        **{name: ["one", board.welcome["device_class"]] for name in ("name", "device")},
        "token": [1],
        "digest": [model.digest],
        "label": ["team=a"],
        "workload": samples,
        "trial_id": [order.id for order in held.trials],
        "trial": [trial.id for trial in ended[0].trials() + ended[-1].finalists()],
        "device_id": [board.welcome["device_id"]],
        "round_id": [held.round_id],
        "attempt": [held.attempt],
    }
    rig.token("reader")
    bodies = {
        "/v1/boards": [board.facts],
        "/v1/workloads": samples,
        "/v1/dashboard/preview": samples,
    }
    schema = schema_of_every_route(rig.service)
    mix_in(schema, known, bodies)
    # Last, since a revoked board is refused everything.
    schema["paths"] = dict(sorted(schema["paths"].items(), key=lambda item: item[0].endswith("/revoke")))
    upload = schema["paths"][UPLOAD].pop("post")
    if uploads:
        schema["paths"] = {UPLOAD: {"post": upload}}
    (folder / "openapi.json").write_text(json.dumps(schema))
    (folder / "schemathesis.toml").write_text(CONFIG)
    options = {
        "url": rig.stack.url,
        "header": f"Authorization: Bearer {rig.stack.token}",
        "checks": "not_a_server_error",
        "phases": phases,
        "max-examples": examples,
        "seed": SEED,
        "generation-database": "none",
        "max-redirects": 0,
        "request-timeout": 30,
        "suppress-health-check": "all",
        "warnings": "off",
    }
    command = [Path(sys.executable).with_name("st"), "run", "openapi.json", "--no-shrink", "--no-color"]
    command += [f"--{name}={value}" for name, value in options.items()]
    importing = contextlib.nullcontext() if uploads else models.importing_in_process({"layers": 1})
    with importing, (folder / "report.txt").open("w") as report:
        status = subprocess.call(command, cwd=folder, stdout=report, stderr=report, env={"NO_PROXY": "127.0.0.1"})
    report = (folder / "report.txt").read_text()
    assert status == 0, report
    assert f"Tested: {sum(map(len, schema['paths'].values()))}\n" in report, report


@one_stack
def test_no_route_fails_on_a_few_made_up_requests(rig, tmp_path):
    fuzz(rig, tmp_path, 2, "fuzzing")


@pytest.mark.full
@fleet_only
@pytest.mark.parametrize("phase", ["coverage", "fuzzing"])
def test_no_route_fails_on_boundary_values_or_many_made_up_requests(rig, tmp_path, phase):
    """PostgreSQL refuses more values than SQLite does."""
    fuzz(rig, tmp_path, 20, phase)


@pytest.mark.full
@one_stack
def test_no_made_up_model_fails_the_upload(rig, tmp_path):
    fuzz(rig, tmp_path, 6, "fuzzing", uploads=True)
