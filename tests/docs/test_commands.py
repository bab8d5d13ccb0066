"""Every command in the manual, in a block or in a sentence, is checked as far as it can be without running it."""

import ast
import itertools
import re
import tomllib

import click
import pytest
import yaml
from manual import NOT_RUN, PAGES, ROOT, code_spans, simple_commands, steps

from service.cli import COMMANDS, main


def check_ragtune(words):
    """By the real parser, with no option's callback: those open files and devices. A sentence may omit arguments."""
    command = main
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        name, *words = words
        command = command.get_command(None, name)
        assert command, f"there is no command {name}"
    context = click.Context(command)
    values, extra, _ = command.make_parser(context).parse_args(list(words))
    assert not extra
    for parameter in command.get_params(context):
        value = values.get(parameter.name)
        if isinstance(value, str) and not value.isupper() and not isinstance(parameter.type, click.Path):
            parameter.type.convert(value, parameter, context)
    assert all((ROOT / word).exists() for word in words if word.startswith("examples/"))


def check_python(words):
    """A benchmark takes minutes or hours, and may load PyTorch, so it is only read."""
    if words in (["candidates"], ["build/gpu-kit"]):
        assert "__main__.py" in (ROOT / "measure/kit/packing.py").read_text()
        return
    assert words[0] == "-m"
    path = words[1].replace(".", "/")
    [source] = [
        file
        for base in (ROOT, ROOT / "sdk")
        for file in (base / f"{path}.py", base / path / "__main__.py")
        if file.is_file()
    ]
    text = source.read_text()
    text += (ROOT / "benchmarks/cells.py").read_text() if "cells" in text else ""  # Their options are shared.
    strings = {node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant)}
    assert {word for word in words if word.startswith("--")} <= strings


def check_make(words):
    assert all(re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE) for target in words[:1])
    assert all(f"$({setting.partition('=')[0]})" in (ROOT / "Makefile").read_text() for setting in words[1:])


def check_pip(words):
    """It needs the network. tests/sdk installs the two distributions."""
    assert words[0] == "install"
    if local := re.fullmatch(r"(\.[\w/]*)(?:\[(.*)\])?", words[1]):
        project = tomllib.loads((ROOT / local[1] / "pyproject.toml").read_text())["project"]
        assert set(re.findall(r"\w+", local[2] or "")) <= set(project["optional-dependencies"])
    else:
        assert words[1:] == ["ziglang"] and "ziglang" in (ROOT / "sdk/ragtune/toolchain.py").read_text()


def check_apt(words):
    """It needs root. The packages must be those that the tests themselves run on."""
    assert words[0] == "install"
    installed = re.split(r"[\s:,)]+", (ROOT / "Makefile").read_text())
    assert set(words[1:]) <= {*installed, "libc6-arm64-cross"}  # libc6-dev-arm64-cross brings that one.


def check_docker(words):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    compose, action, *rest = (word for word in words if word not in ("-d", "-T"))
    assert compose == "compose" and action in ("up", "exec")
    assert set(rest if action == "up" else rest[:1]) <= set(services)
    if action == "exec":
        check(rest[1:])


def check_pytest(words):
    assert [word for word in words if (ROOT / word).exists()]


CHECKS = {
    "ragtune": check_ragtune,
    "python": check_python,
    "make": check_make,
    "pip": check_pip,
    "apt": check_apt,
    "docker": check_docker,
    "pytest": check_pytest,
}


def check(words):
    if words[0] in CHECKS and words[1:] and words != ["python", "-P"]:
        CHECKS[words[0]](words[1:])


def spelt_out(synopsis):
    """`ragtune token list|revoke [--json]` is two commands, each with every option."""
    words = re.sub(r"(?<= )\[|\](?= |$)|(?<= )\| ", "", synopsis).split()
    return [" ".join(choice) for choice in itertools.product(*(word.split("|") for word in words))]


def commands_of(page):
    pattern = rf"([A-Z_]+=\S+ )*({'|'.join(CHECKS)}) "
    inline = [line for span in code_spans(page) if re.match(pattern, span) for line in spelt_out(span)]
    lines = [*inline, *(step.text for step in steps(page) if step.language == "sh")]
    return [words for line in lines for words in simple_commands(line)]


@pytest.mark.parametrize("page", PAGES)
def test_its_commands_are_ones_that_exist(page):
    for words in commands_of(page):
        try:
            check(words)
        except (AssertionError, click.UsageError) as error:
            pytest.fail(f"{' '.join(words)}: {error}")


@pytest.mark.parametrize(
    "line",
    [
        "ragtune tunes examples/attention.json",
        "ragtune tune WORKLOAD --trials",
        "ragtune tune examples/absent.json",
        "ragtune tune WORKLOAD --trails 4",
        "ragtune tune WORKLOAD --strategy best",
        "ragtune token list extra",
        "python -m benchmarks.suite --absent",
        "pip install '.[absent]'",
        "make absent",
        "echo T=$(docker compose exec -T api ragtune token create --role king) >> .env",
    ],
)
def test_a_wrong_command_is_caught(line):
    with pytest.raises((AssertionError, click.UsageError)):
        for words in simple_commands(line):
            check(words)


def test_the_reference_has_every_command():
    assert {words[1] for words in commands_of("reference/commands") if words[0] == "ragtune"} >= set(COMMANDS)


def test_an_option_that_is_named_alone_belongs_to_a_command():
    def options(command):
        own = {name for parameter in command.get_params(click.Context(command)) for name in parameter.opts}
        names = command.list_commands(None) if isinstance(command, click.Group) else ()
        return own.union(*(options(command.get_command(None, name)) for name in names))

    known = options(main) | set(re.findall(r"--[a-z]+", (ROOT / "workers/candidates.py").read_text()))
    spans = [span for page in PAGES.keys() - {"method"} for span in code_spans(page) if span.startswith("--")]
    assert {name for span in spans for name in re.findall(r"--[a-z-]+", span)} <= known


def test_each_reason_not_to_run_a_command_is_still_needed():
    blocks = [step.text for page in PAGES for step in steps(page) if step.language == "sh"]
    assert [command for command in NOT_RUN if not any(command in text for text in blocks)] == []
