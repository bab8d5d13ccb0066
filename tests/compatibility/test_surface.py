"""Programs written against earlier releases keep working: the surface may grow, and nothing else."""

import json
from typing import Literal

import click
import pytest
from fastapi import FastAPI
from pydantic import Field, create_model

from tests.compatibility.surface import Surface, breaks, current, of_integrations


def test_nothing_public_is_gone_or_narrower(release):
    assert breaks(json.loads((release / "surface.json").read_text()), current()) == []


@pytest.mark.full
def test_no_integration_is_gone_or_narrower(second_or_later):
    assert breaks(json.loads((second_or_later / "integrations.json").read_text()), of_integrations()) == []


def function(value):
    surface = Surface()
    surface.add_python(["f"], value)
    return surface


def command(*names, **settings):
    surface = Surface()
    surface.add_command(["c"], click.Command("c", params=[click.Option(names, **settings)] if names else []))
    return surface


def route(body=None, answer=None, path="/v1/a"):
    def handle(given):
        pass

    app, surface = FastAPI(), Surface()
    handle.__annotations__["given"] = create_model("Given", **body or {})
    app.post(path, response_model=create_model("Answer", **answer or {}))(handle)
    surface.add_routes(app.openapi())
    return surface


@pytest.mark.parametrize(
    ("narrow", "wide", "words"),
    [
        (function(lambda a: 0), function(lambda a, b=1: 0), "b is gone"),
        (function(lambda a: 0), function(lambda a=1: 0), "a now: required"),
        (function(lambda *, a: 0), function(lambda a: 0), "a lost: place 0"),
        (command(), command("--n"), "--n is gone"),
        (command("--n", required=True), command("--n"), "required"),
        (command("--n", type=click.IntRange(1, 8)), command("--n", type=click.IntRange(1, 9)), "maximum 8"),
        (command("--n", type=click.Choice("a")), command("--n", type=click.Choice("ab")), "lost: choice b"),
        (route(), route({"n": (int, 1)}), "body > n is gone"),
        (route({"n": (int, 1)}), route({"n": (int | None, 1)}), "lost: null"),
        (route({"n": (int, Field(ge=1))}), route({"n": (int, Field(ge=0))}), "minimum of integer 1"),
        (route({"n": (Literal["a"], ...)}), route({"n": (Literal["a", "b"], ...)}), "lost: choice b"),
        (route(), route(answer={"n": (int, ...)}), "200 > n is gone"),
        (route(answer={"n": (int | None, ...)}), route(answer={"n": (int, ...)}), "may be null"),
        (Surface(), route({"n": (int, ...)}), "POST /v1/a is gone"),
    ],
)
def test_a_change_is_a_break_one_way_and_an_addition_the_other(narrow, wide, words):
    assert words in "\n".join(breaks(wide, narrow))
    assert breaks(narrow, wide) == []


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (function(lambda a: 0), function(lambda a, b: 0), "b is new and required"),
        (function(lambda a=1: 0), function(lambda a=2: 0), "lost: = 1"),
        (function(lambda a, b: 0), function(lambda b, a: 0), "lost: place"),
        (command("--n"), command("--n", is_flag=True), "lost: takes a value"),
        (route(), route({"n": (int, ...)}), "n is new and required"),
        (route(answer={"n": (int, ...)}), route(answer={"n": (str, ...)}), "may be string"),
    ],
)
def test_some_changes_are_never_additions(old, new, words):
    assert words in "\n".join(breaks(old, new))
