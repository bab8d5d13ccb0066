"""`python KIT`: run the GPU's tests, tune through the service, time the results beside PyTorch, and write one report.

The tests and the models' first jobs time nothing that is reported, so they run side by side. All else runs alone.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.gpu_kit.cases import LENGTHS
from benchmarks.gpu_kit.report import write_report
from benchmarks.gpu_kit.steps import Clock, Outcome, run_step
from ragtune.lengths import read_lengths

_OPENING, _JOB, _COMPARISON, _MODEL_JOB, _EXPORT = 150, 30, 22, 70, 10
"""Shares of the time."""
_SEARCHING = 0.4
"""Of a job's time. The rest is for starting, and for the final round."""
_ENOUGH_FOR_MODELS = 900
"""Seconds in all. With fewer, the models keep their default schedules."""
_MOST_TESTERS = 6


class Run:
    def __init__(self, kit: Path, scratch: Path, asked: argparse.Namespace) -> None:
        self.kit, self.scratch, self.asked = kit, scratch, asked
        self.settings = json.loads((kit / "kit.json").read_text())
        self.is_rehearsal = not asked.device.rpartition(":")[2].isdecimal() and ":" in asked.device
        self.cases = self.settings["rehearsal" if self.is_rehearsal else "gpu"]
        self.outcomes: list[Outcome] = []
        self.cells: list[dict[str, Any]] = []
        self.histograms = {name: self._histogram(name) for name in LENGTHS}

    def _histogram(self, name: str) -> Counter[int]:
        counts, cut = read_lengths(self.kit / "lengths" / f"{name}.txt")["histogram"], Counter[int]()
        for length, count in counts.items():
            cut[min(int(length), self.cases["longest"])] += count
        return cut

    def shapes(self, size: int, *names: str) -> dict[str, Any]:
        counts = sum((self.histograms[name] for name in names), Counter[int]())
        return {"batch_size": size, "histogram": {str(length): count for length, count in counts.items()}}

    def step(self, name: str, seconds: float, *arguments: object, home: str = "home", **environment: str) -> Outcome:
        environment |= {"RAGTUNE_HOME": str(self.scratch / home), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        self.outcomes.append(outcome := run_step(name, arguments, seconds, self.scratch, environment))
        return outcome

    def written(self, name: str, value: object) -> Path:
        (self.scratch / name).write_text(json.dumps(value))
        return self.scratch / name

    def test(self, seconds: float) -> None:
        tests, testers = self.kit / "tests", min(_MOST_TESTERS, len(os.sched_getaffinity(0)))
        options = ["-v", "--tb=short", "-p", "no:cacheprovider", "--import-mode=importlib", f"--rootdir={self.kit}"]
        options += ["-c", os.devnull, "-o", "markers=full", "-n", testers]
        chosen = ["-k", f"not opencl and not stand_in and ({self.asked.tests})"]
        chosen += ["-m", "not full"] if self.is_rehearsal else []
        paths = os.pathsep.join((os.environ["PYTHONPATH"], str(tests / "support")))
        self.step(
            "tests", seconds, "pytest", *options, *chosen, tests, GPU_UNDER_TEST=self.asked.device, PYTHONPATH=paths
        )

    def tune(self, name: str, size: int, seconds: float) -> None:
        operator = self.cases["operators"][name]
        operator = operator | {"groups": size} if operator["kind"] == "grouped_matmul" else operator
        workload = self.written(f"{name}-{size}.json", {"operator": operator, "shapes": self.shapes(size, *LENGTHS)})
        budget = ("--trials", 2) if self.is_rehearsal else ("--trials", 256, "--seconds", max(seconds * _SEARCHING, 1))
        options = ("--backend", self.asked.device, "--out", f"{name}-{size}.ragtune", *budget)
        self.step(f"tune {name}, batch size {size}", seconds, "ragtune", "tune", workload, *options)

    def tune_model(self, number: int, seconds: float, searches: bool) -> None:
        """Each has a home of its own, since two services cannot share a board's name."""
        (name, config), size = list(self.cases["models"].items())[number], min(self.cases["batch_sizes"])
        lengths = self.scratch / f"lengths-{number}.txt"
        lengths.write_text("".join(f"{each}\n" for counts in self.histograms.values() for each in counts.elements()))
        budget = ("--seconds", seconds * _SEARCHING) if searches else ("--trials", 0)
        options = (
            "--lengths",
            lengths,
            "--batch-size",
            size,
            "--precision",
            "bfloat16",
            "--backend",
            self.asked.device,
        )
        arguments = (f"model-{number}", json.dumps(config), *options, *budget, "--out", f"model-{number}.ragtune")
        title = f"tune {name}" if searches else f"build {name} with the default schedules"
        self.step(title, seconds, "benchmarks.gpu_kit.model", *arguments, home=f"home-{number}")

    def compare(self, name: str, seconds: float, bundle: str, **more: str) -> None:
        """`bundle` may have a place for the batch size."""
        cells = [
            {"case": name, "lengths": file, "shapes": self.shapes(size, file), "bundle": bundle.format(size), **more}
            for size in self.cases["batch_sizes"]
            for file in LENGTHS
        ]
        listed = self.written("cells.json", cells)
        outcome = self.step(f"time {name}", seconds, "benchmarks.gpu_kit.compare", listed, self.asked.device)
        self.cells += [json.loads(line) for line in outcome.output.splitlines() if line[:1] + line[-1:] == "{}"]

    def everything(self, out: Path) -> None:
        operators, models, sizes = (self.cases[part] for part in ("operators", "models", "batch_sizes"))
        model_job = _MODEL_JOB if self.asked.seconds >= _ENOUGH_FOR_MODELS else 0
        shares = len(operators) * (len(sizes) * _JOB + _COMPARISON) + len(models) * (model_job + _COMPARISON)
        clock = Clock(self.asked.seconds, _OPENING + shares + _EXPORT)
        with ThreadPoolExecutor(1 + len(models)) as threads:
            seconds = clock.take(_OPENING)
            building = [threads.submit(self.tune_model, number, seconds, False) for number in range(len(models))]
            for each in (threads.submit(self.test, seconds), *building):
                each.result()
        for name in operators:
            for size in sizes:
                self.tune(name, size, clock.take(_JOB))
            self.compare(name, clock.take(_COMPARISON), name + "-{}.ragtune")
        self.step("record the trials", clock.take(_EXPORT), "ragtune", "export", "--out", out / "trials.jsonl.gz")
        for number, name in enumerate(models):
            if model_job:
                self.tune_model(number, clock.take(model_job), searches=True)
            self.compare(name, clock.take(_COMPARISON), f"model-{number}.ragtune", original=f"model-{number}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python KIT", description=__doc__.splitlines()[0].partition(": ")[2])
    parser.add_argument("--device", default="cuda:0", help="the GPU, or cuda:interpreter to rehearse [cuda:0]")
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the report's folder [gpu-report]")
    parser.add_argument("--seconds", type=float, default=460, help="for all of it; more goes to tuning [460]")
    parser.add_argument("--tests", default="test", metavar="WORDS", help="only these tests, as for pytest -k")
    asked = parser.parse_args(sys.argv[2:])
    (out := asked.out.resolve()).mkdir(parents=True, exist_ok=True)
    for name in [name for name in os.environ if name.startswith("RAGTUNE_")]:
        del os.environ[name]  # The kit's service is its own.
    with tempfile.TemporaryDirectory(prefix="ragtune-kit-") as scratch:
        run = Run(Path(sys.argv[1]), Path(scratch), asked)
        try:
            run.everything(out)
        finally:
            facts = {
                "device": asked.device,
                "emulated": run.is_rehearsal,
                "real_lengths": run.settings["has_real_lengths"],
            }
            print(write_report(out, facts, run.outcomes, run.cells))
    return any(outcome.problem for outcome in run.outcomes)


if __name__ == "__main__":
    sys.exit(main())
