"""The README and the pages under docs/, as blocks, commands, links and anchors."""

import functools
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
_DOCS = ROOT / "docs"
PAGES = {"README": ROOT / "README.md"} | {
    str(path.relative_to(_DOCS).with_suffix("")): path for path in sorted(_DOCS.rglob("*.md"))
}

NOT_RUN = {
    "make test": "it is what runs this test",
    "docker compose": "it needs a Docker daemon; tests/fleet runs the same services as processes",
    "python candidates": "it needs an NVIDIA GPU; test_gpu_commands.py runs it in the interpreter",
    "gpu-kit": "it needs an NVIDIA GPU; test_gpu_kit.py packs it, and runs it in the interpreter",
}
"""The commands in blocks that are only checked, each with its reason. All the others are run."""


@dataclass(frozen=True)
class Step:
    """One shell command, or a whole block in another language."""

    language: str
    text: str
    section: str
    """The heading above it, or "" for the top of the page."""
    shown: str = ""
    """Its output, if the page shows that in a text block right after it."""

    @property
    def is_run(self):
        if self.language == "sh":
            return not any(command in self.text for command in NOT_RUN)
        return self.language in ("python", "diff")


@functools.cache
def _tokens(path):
    return MarkdownIt("commonmark").enable("table").parse(path.read_text())


def _inline(path):
    return [child for token in _tokens(path) for child in token.children or ()]


def steps(page):
    found, section, tokens = [], "", _tokens(PAGES[page])
    for at, token in enumerate(tokens):
        if token.type == "heading_open" and token.tag != "h1":
            section = tokens[at + 1].content
        elif token.info == "sh":
            lines = token.content.replace("\\\n", "").splitlines()
            found += [Step("sh", re.sub(r"\s+# .*", "", line), section) for line in lines if line.strip()]
        elif token.info == "text" and tokens[at - 1].info in ("sh", "python"):
            found[-1] = replace(found[-1], shown=token.content)
        elif token.type in ("fence", "code_block"):
            found.append(Step(token.info, token.content, section))
    return found


def code_spans(page):
    return [token.content for token in _inline(PAGES[page]) if token.type == "code_inline"]


def links(page):
    return [target for token in _inline(PAGES[page]) if (target := token.attrGet("href") or token.attrGet("src"))]


def anchors(path):
    """As GitHub makes them from the headings."""
    tokens = _tokens(path)
    titles = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def simple_commands(line):
    """The words of each command in a line of shell, those inside `$(...)` too, without assignments or redirections."""
    inner = re.findall(r"\$\(([^()]*)\)", line)
    outer = re.sub(r" >>? \S+$", "", re.sub(r"\$\([^()]*\)", "VALUE", line))
    commands = [shlex.split(re.sub(r"^([A-Z_]+=\S*\s*)+", "", text)) for text in (outer, *inner)]
    return [words for words in commands if words]


def patched(diff):
    """The new text of each file in a diff. Each hunk follows `--- PATH`, and must match that file in one place.

    A hunk that only adds lines makes a new file.
    """
    texts = {}
    for path, hunk in re.findall(r"^--- (\S+)\n((?:[ +].*\n|-(?!-- ).*\n)+)", diff, re.MULTILINE):
        old, new = (
            "\n" + "".join(line[1:] for line in hunk.splitlines(keepends=True) if line[0] != other) for other in "+-"
        )
        if old == "\n":
            assert not (ROOT / path).exists(), f"{path} is there already"
            texts[path] = new.removeprefix("\n")
            continue
        text = texts.get(path) or (ROOT / path).read_text()
        assert text.count(old) == 1, f"{path} does not hold this once:{old}"
        texts[path] = text.replace(old, new)
    assert texts, "the diff has no hunk"
    return texts
