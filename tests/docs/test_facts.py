"""What the manual names is there: links, files, routes, settings, calls and limits."""

import inspect
import json
import re
from urllib.parse import urlsplit

import pytest
from manual import PAGES, ROOT, anchors, code_spans, links, patched, steps
from pydantic import TypeAdapter

import ragtune
from ragtune import limits
from ragtune.client import Job
from ragtune.operators import Operator
from service.app import create_app
from service.jobs.request import JobRequest
from service.settings import Settings
from tuner.ops import program_of

PACKAGES = ("sdk/ragtune", "db", "measure", "service", "tuner", "wire", "workers")
UNITS = {"": 1, "MiB": 1 << 20, "GiB": 1 << 30, "minutes": 60, "days": 24 * 3600}


def table_after(page, heading):
    """The cells of the first table under it, without the header."""
    rows = re.search(rf"^#+ {heading}\n.*?^\|-[^\n]*\n(.*?)\n\n", PAGES[page].read_text(), re.M | re.S)[1]
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows.splitlines()]


@pytest.mark.parametrize("page", PAGES)
def test_its_links_and_paths_lead_somewhere(page):
    for link in map(urlsplit, links(page)):
        if not link.scheme:
            target = (PAGES[page].parent / link.path).resolve() if link.path else PAGES[page]
            assert target.exists() and (not link.fragment or link.fragment in anchors(target)), link.geturl()
    folders = "|".join([*PACKAGES, "benchmarks", "deploy", "docs", "examples", "tests"])
    paths = [span for span in code_spans(page) if re.fullmatch(rf"({folders})/\S*", span)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES)
def test_a_name_is_in_the_file_that_it_is_said_to_be_in(page):
    for name, path in re.findall(r"`(\w+)`\s+in\s+`(\S+\.py)`", PAGES[page].read_text()):
        assert re.search(rf"^ *(def |class )?{name}\b", (ROOT / path).read_text(), re.MULTILINE), f"{name} in {path}"


def test_the_readme_or_the_reference_lists_every_page():
    of_the_reference = {page for page in PAGES if page.startswith("reference/")}
    assert {f"{page}.md" for page in of_the_reference} <= set(links("reference"))
    assert {f"docs/{page}.md" for page in PAGES.keys() - of_the_reference - {"README"}} <= set(links("README"))


def test_the_source_names_only_pages_that_exist():
    files = [file for folder in (*PACKAGES, "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    files += [ROOT / "docker-compose.yml", *(file for file in (ROOT / "deploy").rglob("*") if file.is_file())]
    named = {page for file in files for page in re.findall(r"docs/([\w/-]+)\.md", file.read_text())}
    assert named and named <= set(PAGES)


@pytest.mark.parametrize("page", PAGES)
def test_its_blocks_are_valid(page):
    for step in steps(page):
        assert step.language in ("sh", "python", "c", "diff", "json", "text"), "a block says what language it is in"
        if step.language == "python":
            compile(step.text, page, "exec")
        elif step.language == "diff":
            patched(step.text)
        elif step.language == "json":
            value = json.loads(step.text)
            if "kind" in value:
                program_of(TypeAdapter(Operator).validate_python(value))
            else:
                JobRequest.model_validate(value if "workload" in value else {"workload": value})


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.json")), ids=lambda path: path.stem)
def test_an_example_is_a_workload(path):
    assert program_of(ragtune.Workload.parse(json.loads(path.read_text())).operator).inputs


def test_the_table_of_limits_is_the_codes():
    stated = {}
    for _, amounts, names in table_after("reference", "Limits"):
        for amount, name in zip(amounts.split("; "), names.split("; "), strict=True):
            number, _, unit = amount.partition(" ")
            stated[name.strip("`")] = int(number.replace(",", "")) * UNITS[unit]
    assert stated == {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}


def test_the_table_of_routes_is_the_apis():
    """A route without a method has the one before it, and a short one replaces the last part of the one before it."""
    stated, method, stem = set(), None, None
    for routes, _ in table_after("reference/rest", "Routes"):
        for given, path in re.findall(r"`(?:([A-Z]+) )?(\S+)`", routes):
            if given or path.startswith("/v1"):
                stem = path.rpartition("/")[0]
            else:
                path = stem + path
            method = given or method
            stated.add((method, re.sub(r"\{\w+\}", "{}", path)))
    paths = create_app(None, reap=False).openapi()["paths"]
    served = {(method.upper(), re.sub(r"\{\w+\}", "{}", path)) for path, methods in paths.items() for method in methods}
    assert stated == {route for route in served if not route[1].startswith(("/v1/boards", "/v1/dashboard"))}


def test_the_table_of_settings_is_the_codes(tmp_path):
    source = "".join(file.read_text() for folder in PACKAGES for file in (ROOT / folder).rglob("*.py"))
    read = {*re.findall(r"RAGTUNE_[A-Z_]+", source), *Settings(tmp_path).to_environment()}
    for_children_only = {"RAGTUNE_LIFELINE"}
    stated = {name for row in table_after("reference", "Settings") for name in re.findall(r"\w+", row[0])}
    assert stated == read - for_children_only


def test_the_table_of_calls_is_the_clients():
    rows = table_after("reference/python", "Python client")
    calls = re.findall(r"`(client|job)\.(\w+)\((.*?)\)`", " ".join(row[0] for row in rows))
    assert calls
    for owner, name, parameters in calls:
        real = inspect.signature(getattr(ragtune.Client if owner == "client" else Job, name)).parameters
        assert re.findall(r"\w+", parameters) == list(real)[1:], name
