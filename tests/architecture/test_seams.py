"""The rules that keep each idea behind one seam. import-linter holds the layers; these need the syntax tree."""

import ast
import functools
import graphlib

import pytest
from manual import ROOT

from tuner.backends import BACKENDS

PACKAGES = ("sdk/ragtune", "db", "measure", "service", "tuner", "wire", "workers")
REGISTRIES = {"ragtune.runtime.executors", "tuner.backends", "workers.devices"}
NAMES = {*BACKENDS, "gpu"}
MODEL_CLASSES = {"WholeModel", "ModelManifest", "ModelBundle", "Model"}


@functools.cache
def modules():
    trees = {}
    for package in PACKAGES:
        for path in (ROOT / package).rglob("*.py"):
            parts = path.relative_to((ROOT / package).parent).with_suffix("").parts
            trees[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_text())
    return trees


def imports(tree, known):
    """Also those inside functions and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (name if (name := f"{node.module}.{each.name}") in known else node.module for each in node.names)


def circle(trees):
    graph = {name: set(imports(tree, trees)) - {name} for name, tree in trees.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def literals(node):
    parts = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    return {part.value for part in parts if isinstance(part, ast.Constant)}


def operands_tested(node):
    """The operands of a node that chooses by a value: a comparison, a case, a table, or a test of a prefix."""
    match node:
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.MatchValue():
            return [node.value]
        case ast.Dict() if len(node.keys) > 1:
            return node.keys
        case ast.Call(func=ast.Attribute(attr="startswith" | "endswith" | "in_")):
            return node.args
    return []


def compares_a_back_end(tree):
    return any(literals(operand) & NAMES for node in ast.walk(tree) for operand in operands_tested(node))


def asks_for_a_model(tree):
    def words(node):
        return {getattr(each, "id", None) or getattr(each, "attr", None) for each in ast.walk(node)}

    for node in ast.walk(tree):
        match node:
            case ast.Compare(left=subject) | ast.Match(subject=subject) if "kind" in ast.unparse(subject):
                if any("model" in literals(operand) for each in ast.walk(node) for operand in operands_tested(each)):
                    return True
            case ast.Compare(left=ast.Name(id="GRAPH")):  # A model's bundle is told by this member.
                return True
            case ast.Call(func=ast.Name(id="isinstance"), args=[_, kinds]) | ast.MatchClass(cls=kinds):
                if words(kinds) & MODEL_CLASSES:
                    return True
            case ast.Name(id=name) | ast.Attribute(attr=name) if name.lstrip("_").startswith("is_model"):
                return True
    return False


def test_no_files_import_each_other_in_a_circle():
    assert circle(modules()) is None


def test_a_back_ends_name_is_compared_only_in_its_registries():
    assert {name for name, tree in modules().items() if compares_a_back_end(tree)} == REGISTRIES


def test_five_files_at_most_ask_whether_a_job_is_a_models():
    askers = [name for name, tree in modules().items() if asks_for_a_model(tree)]
    assert 0 < len(askers) <= 5, askers


def test_a_circle_is_found_through_an_import_inside_a_function():
    trees = {"a.one": "from a import two", "a.two": "def later():\n    from a.one import name"}
    assert set(circle({name: ast.parse(text) for name, text in trees.items()})) == set(trees)


@pytest.mark.parametrize(
    ("rule", "source"),
    [
        (compares_a_back_end, "target.backend != 'fpga'"),
        (compares_a_back_end, "name in (None, 'cpu')"),
        (compares_a_back_end, "device.startswith('cuda')"),
        (compares_a_back_end, "{'cuda': 1, 'opencl': 2}"),
        (compares_a_back_end, "match name:\n    case 'cpu': pass"),
        (asks_for_a_model, "job.workload.kind == 'model'"),
        (asks_for_a_model, "operator['kind'] != 'model'"),
        (asks_for_a_model, "isinstance(manifest, ModelManifest)"),
        (asks_for_a_model, "is_model_bundle(path)"),
        (asks_for_a_model, "GRAPH in archive.namelist()"),
    ],
)
def test_the_rules_see_each_way_of_asking(rule, source):
    assert rule(ast.parse(source))
