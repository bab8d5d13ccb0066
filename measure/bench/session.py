"""The processes that a benchmark runs in.

Timing has one, since thread counts and the allocator are set through the environment before anything loads.
The default schedule is built in another, since TVM's LLVM and PyTorch can crash when they share one.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from measure.bench.results import Report, Thoroughness
from ragtune import Workload
from ragtune.errors import RagtuneError
from ragtune.operators import Operator
from ragtune.runtime.target import host_target
from tuner.backends import get_backend


class BenchSession:
    """Benchmarks at one thread count. Keep it open for many, and the peers load once."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._defaults: dict[Operator, bytes] = {}
        # These two force slower kernels on NumPy's BLAS.
        environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        # Freed memory is kept, as under jemalloc, so that nobody's result pays for page faults.
        environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}
        self._timer, self._builder = _Process(environment), _Process(os.environ)

    def bench(
        self, bundle: bytes, workload: Workload, seconds: float = 2.0, thoroughness: Thoroughness = "normal"
    ) -> Report:
        operator, notes = workload.operator, []
        if operator not in self._defaults:
            try:
                self._defaults[operator] = self._builder.call(_build_default, operator, self._threads)
            except RagtuneError as error:
                notes.append(f"The default schedule could not be built here: {error}")
        default = self._defaults.get(operator)
        report: Report = self._timer.call(_bench, bundle, default, workload, self._threads, seconds, thoroughness)
        report.notes += notes
        return report

    def bench_model(
        self, paths: Sequence[str], originals: Sequence[str], workload: Workload, seconds: float
    ) -> list[Report]:
        return list(self._timer.call(_bench_model, paths, originals, workload, self._threads, seconds))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._timer.close()
        self._builder.close()


def _build_default(operator: Operator, threads: int) -> bytes:
    backend, target = get_backend("cpu"), host_target()
    return backend.build(operator, backend.space(operator, target, threads).default, target, threads)


def _bench(*arguments: Any) -> Report:
    from measure.bench.kernel import run_bench

    return run_bench(*arguments)


def _bench_model(*arguments: Any) -> list[Report]:
    from measure.bench.model import run_model_bench

    return run_model_bench(*arguments)


class _Process:
    """Calls functions of this module in a fresh interpreter, which ends when its input closes."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        assert self._child.stdin and self._child.stdout
        try:
            pickle.dump((function, arguments), self._child.stdin)
            self._child.stdin.flush()
            answer = pickle.load(self._child.stdout)
        except (EOFError, BrokenPipeError):
            raise RagtuneError(f"the benchmark's process ended with status {self._child.wait()}") from None
        if isinstance(answer, RagtuneError):
            raise answer
        return answer

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._child:
            self._child.kill()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    # A peer that cannot run gets a note in the report, and need not say so on the terminal too.
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="torch|transformers|onnx|openvino|measure.bench.peers")
    with os.fdopen(os.dup(1), "wb") as answers, contextlib.suppress(EOFError, BrokenPipeError):
        os.dup2(2, 1)  # What a library prints must not land among the answers.
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = function(*arguments)
            except RagtuneError as error:
                answer = error
            pickle.dump(answer, answers)
            answers.flush()
