"""The public surface as a table, and what counts as a break of it.

A row is a name, an option or a field, under its parent's row. It may have:

    offers  what callers may rely on; the list may only grow
    asks    what callers must do or put up with; the list may only shrink
    limits  which may only widen
"""

import importlib
import inspect
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import click

import ragtune
from ragtune.runtime.recorder import LengthRecord
from service.app import create_app
from service.cli import main
from service.context import Service
from service.settings import Settings

UNDER = " > "
_SPECIAL_METHODS = ("__init__", "__call__", "__enter__", "__exit__")
_INTERNAL = {"Kernel.__init__", "Model.__init__", "Job.__init__", "LengthRecord.__init__", "LengthRecord.add"}
_INTERNAL |= {"RagtuneModule.__init__"}
_LIMITS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_LIMITS += tuple(name.replace("min", "max").replace("Min", "Max") for name in _LIMITS)


class Surface(dict):
    def add(self, path, offers=(), asks=(), limits=None):
        row = self.setdefault(UNDER.join(path), {})
        for name, facts in (("offers", offers), ("asks", asks)):
            if facts := {fact for fact in facts if fact}:
                row[name] = sorted(facts.union(row.get(name, ())))
        if limits := {name: value for name, value in (limits or {}).items() if value is not None}:
            row["limits"] = row.get("limits", {}) | limits

    def add_python(self, path, value):
        if inspect.isclass(value):
            bases = [base for base in value.__mro__[1:-1] if base.__module__.startswith(("builtins", "ragtune"))]
            self.add(path, [f"is a {base.__name__}" for base in bases])
            ours = [base for base in reversed(value.__mro__) if base.__module__.startswith("ragtune")]
            members = {name: member for base in ours for name, member in vars(base).items()}
            for name, member in (members | dict.fromkeys(getattr(value, "model_fields", ()))).items():
                public = name in _SPECIAL_METHODS or not name.startswith(("_", "model_"))
                if public and f"{value.__name__}.{name}" not in _INTERNAL:
                    self.add_python([*path, name], getattr(member, "__func__", member))
        elif inspect.isfunction(value):
            self.add(path, ["callable"])
            for place, each in enumerate(inspect.signature(value).parameters.values()):
                if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                    self.add([*path, "*" if each.kind == each.VAR_POSITIONAL else "**"])
                elif each.name not in ("self", "cls"):
                    optional = each.default is not each.empty
                    offers = [each.kind != each.KEYWORD_ONLY and f"place {place}", optional and f"= {each.default!r}"]
                    offers.append(each.kind != each.POSITIONAL_ONLY and "by name")
                    self.add([*path, each.name], offers, [not optional and "required"])
        else:
            self.add(path, ["value"])

    def add_command(self, path, command):
        self.add(path)
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        for each in command.params:
            has_default = isinstance(each.default, str | int | float)
            offers = [has_default and f"= {each.default!r}", each.envvar and f"reads {each.envvar}"]
            offers += [(each.multiple or each.nargs < 0) and "repeats"]
            offers += ["flag" if getattr(each, "is_flag", False) else "takes a value"]
            choices = getattr(each.type, "choices", ())
            offers += [f"choice {choice}" for choice in choices]
            asks = [each.required and "required", choices and "a choice"]
            asks += [isinstance(each.type, click.types.IntParamType) and "an integer"]
            limits = {"minimum": getattr(each.type, "min", None), "maximum": getattr(each.type, "max", None)}
            names = [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts + each.secondary_opts
            for name in names:
                self.add([*path, name], offers, asks, limits)
        if isinstance(command, click.Group):
            context = click.Context(command)
            for name in command.list_commands(context):
                self.add_command([*path, name], command.get_command(context, name))

    def add_routes(self, document):
        schemas = document.get("components", {}).get("schemas", {})
        for route, methods in document["paths"].items():
            for method, operation in methods.items():
                path = [f"{method.upper()} {route}"]
                self.add(path)
                for each in operation.get("parameters", ()):
                    field = [*path, f"{each['in']} {each['name']}"]
                    self.add(field, asks=[each.get("required") and "required"])
                    self._add_schema(field, each["schema"], schemas, sent=True)
                bodies = {"body": operation.get("requestBody", {})}
                bodies |= {status: body for status, body in operation["responses"].items() if status.startswith("2")}
                for name, body in bodies.items():
                    if content := body.get("content", {}):
                        self.add([*path, name], content, [body.get("required") and "required"])
                    for media in content.values():
                        self._add_schema([*path, name], media.get("schema", {}), schemas, sent=name == "body")

    def _add_schema(self, path, schema, schemas, sent, within=()):
        """What is `sent` may come to take more types. What is answered may come to have fewer."""
        if "default" in schema and sent:
            self.add(path, [f"= {schema['default']!r}"])
        if reference := schema.get("$ref"):
            if reference not in within:
                self._add_schema(path, schemas[reference.rpartition("/")[2]], schemas, sent, (*within, reference))
            return
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            for branch in branches:
                self._add_schema(path, branch, schemas, sent, within)
            return
        kind, choices = schema.get("type", "anything"), _choices(schema)
        kinds = ["number", "integer"] if kind == "number" else [kind]
        if sent:
            limits = {f"{name} of {kind}": schema.get(name) for name in _LIMITS}
            asks = [choices and "a choice", "pattern" in schema and f"matches {schema['pattern']}"]
            self.add(path, [*kinds, *(f"choice {choice}" for choice in choices)], asks, limits)
        else:
            self.add(path, [f"choice {choice}" for choice in choices], [f"may be {kind}" for kind in kinds])
        for keyword, name in (("items", "[]"), ("additionalProperties", "{}")):
            if isinstance(schema.get(keyword), dict):
                self._add_schema([*path, name], schema[keyword], schemas, sent, within)
        fields = dict(schema.get("properties", {}))
        # Each kind of operator, and each distribution, has fields of its own.
        tag = next((name for name in ("kind", "name") if sent and _choices(fields.get(name, {}))), None)
        for parent in [[*path, f"{tag} {choice}"] for choice in _choices(fields.pop(tag, {}))] or [path]:
            self.add(parent)
            for name, field in fields.items():
                required = name in schema.get("required", ())
                self.add([*parent, name], [required and not sent and "always"], [required and sent and "required"])
                self._add_schema([*parent, name], field, schemas, sent, within)


def _choices(schema):
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def current():
    surface = Surface()
    for name in ragtune.__all__:
        surface.add_python([f"ragtune.{name}"], getattr(ragtune, name))
    surface.add_python(["LengthRecord"], LengthRecord)
    surface.add_command(["ragtune"], main)
    with tempfile.TemporaryDirectory() as home, closing(Service(Settings(Path(home)))) as service:
        surface.add_routes(create_app(service, reap=False).openapi())
    return surface


def of_integrations():
    """Read in a process of its own, since PyTorch must not share one with TVM."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_integrations).result()


def _integrations():
    surface = Surface()
    for package in ("c", "sentence_transformers", "torch"):
        module = importlib.import_module(f"ragtune.integrations.{package}")
        for name in module.__all__:
            surface.add_python([f"{module.__name__}.{name}"], getattr(module, name))
    return surface


def breaks(old, new):
    """In words, each change that a program written against `old` could trip over."""
    found = []
    for name in sorted({*old, *new}):
        parent, before, now = name.rpartition(UNDER)[0], old.get(name), new.get(name)
        if now is None:
            found += [f"{name} is gone"] * (not parent or parent in new)
        elif before is None:
            found += [f"{name} is new and required"] * (parent in old and "required" in now.get("asks", ()))
        else:
            found += [f"{name} lost: {fact}" for fact in before.get("offers", ()) if fact not in now.get("offers", ())]
            found += [f"{name} now: {fact}" for fact in now.get("asks", ()) if fact not in before.get("asks", ())]
            for limit, value in now.get("limits", {}).items():
                was = before.get("limits", {}).get(limit)
                kind = limit.partition(" of ")[2]
                is_new_type = kind and kind not in before.get("offers", ())
                if not is_new_type and (was is None or (value > was if "min" in limit.lower() else value < was)):
                    found.append(f"{name} now: {limit} {value}")
    return found
