"""One definition, from its file's fields to a verdict."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

import ragtune
from benchmarks.flashinfer import dsa, gdn, gemm, gqa, mamba, mla, moe, rmsnorm, rope, sampling
from benchmarks.flashinfer.building import default_bundle
from benchmarks.flashinfer.case import Case, Inexpressible
from benchmarks.flashinfer.comparison import difference
from benchmarks.flashinfer.definition import Definition
from benchmarks.flashinfer.reference import run_reference

FAMILIES: dict[str, Callable[[Definition, np.random.Generator], Case]] = {
    "dsa_paged": dsa.case,
    "gdn": gdn.case,
    "gemm": gemm.case,
    "gqa_paged": gqa.paged_case,
    "gqa_ragged": gqa.ragged_case,
    "mamba_ssu": mamba.case,
    "mla_paged": mla.paged_case,
    "mla_ragged": mla.ragged_case,
    "moe": moe.case,
    "rmsnorm": rmsnorm.case,
    "rope": rope.case,
    "sampling": sampling.case,
}


@dataclass(frozen=True)
class Verdict:
    family: str
    needs: str = ""
    """Why it is not expressed."""
    problems: tuple[str, ...] = ()
    note: str = ""

    @property
    def matches(self) -> bool:
        return not self.needs and not self.problems

    def __str__(self) -> str:
        if self.needs:
            return f"needs {self.needs}"
        outcome = f"MISMATCH: {'; '.join(self.problems)}" if self.problems else "matches"
        return f"{outcome} ({self.note})" if self.note else outcome


def check(definition: Definition, builder: Executor, seed: int) -> Verdict:
    if definition.family not in FAMILIES:
        return Verdict(definition.family, needs="a file in this benchmark")
    try:
        case = FAMILIES[definition.family](definition, np.random.default_rng(seed))
    except Inexpressible as need:
        return Verdict(definition.family, needs=str(need))
    bundle = builder.submit(default_bundle, case.operator)
    expected = run_reference(case.resized or definition, case.inputs)
    try:
        results = ragtune.load(bundle.result())(**case.arguments)
    except ragtune.RagtuneError as error:
        return Verdict(definition.family, problems=(f"ragtune refused it: {error}",))
    # A result after the definition's own is an input that the reference writes into.
    for written in case.operator.get("outputs", ())[len(expected) :]:
        expected[written["name"]] = case.inputs[written["name"]]
    results = results if isinstance(results, tuple) else (results,)
    problems = [
        f"{name} {problem}"
        for (name, values), result in zip(expected.items(), results, strict=True)
        if (problem := difference(result, values, case.is_ranking))
    ]
    return Verdict(definition.family, problems=tuple(problems), note=case.note)
