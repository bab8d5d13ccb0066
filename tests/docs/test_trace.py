"""The page that traces an operator through the compiler shows what the compiler really prints."""

import contextlib
import io
import re

import pytest
from manual import steps

EXAMPLES = {step.section: step for step in steps("compiler")}
TIR, ASSEMBLY = "6. TIR", "7. Assembly"


@pytest.fixture(scope="module")
def printed():
    """By section."""
    names, outputs = {}, {}
    for step in steps("compiler"):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(step.text, names)
        outputs[step.section] = output.getvalue()
    return outputs


@pytest.mark.parametrize("section", [section for section in EXAMPLES if section not in ("", TIR, ASSEMBLY)])
def test_an_example_prints_what_is_shown(section, printed):
    assert printed[section] == EXAMPLES[section].shown


def test_the_tir_has_the_lines_that_are_shown(printed):
    def lines(text):
        """Without the buffers' numbers, which any change to the code before them would shift."""
        return [re.sub(r"buffer_\d+", "buffer", line.strip()) for line in text.splitlines()]

    rest = lines(printed[TIR])
    for line in lines(EXAMPLES[TIR].shown):
        if line != "...":
            assert line in rest
            rest = rest[rest.index(line) + 1 :]


def test_the_assembly_has_a_loop_of_the_vector_instructions_that_are_shown(printed):
    def loops(text):
        """Registers, addresses and the order within a loop are LLVM's choice, and may change with its version."""
        blocks = re.finditer(r"^(\.LBB\w+):\n((?:(?!\.LBB).*\n)*?)\s+j\w+\s+\1$", text, re.MULTILINE)
        return [sorted(re.findall(r"^\s+(v\w+)", block[2], re.MULTILINE)) for block in blocks]

    [shown] = loops(EXAMPLES[ASSEMBLY].shown)
    assert shown in loops(printed[ASSEMBLY])
