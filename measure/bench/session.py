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

from measure.bench.results import PeerChoice, Report, SideBySide, Thoroughness
from measure.roofline import Roofline, roofline_of
from ragtune import Workload, load_kernel
from ragtune.errors import RagtuneError
from ragtune.operators import Operator
from ragtune.runtime.executors.base import get_executor
from tuner.backends import backend_of
from tuner.ops.samples import Lengths


def timing_environment(threads: int) -> dict[str, str]:
    """For a process that times peers."""
    # These two force slower kernels on NumPy's BLAS.
    environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    # Freed memory is kept, as under jemalloc, so that nobody's result pays for page faults.
    return environment | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}


class BenchSession:
    """Benchmarks on one device, at one thread count. Keep it open for many, and the peers load once."""

    def __init__(self, threads: int, device: str = "cpu") -> None:
        self._threads, self._device = threads, device
        self._is_on_cpu = get_executor(device).takes_threads
        self._defaults: dict[Operator, bytes] = {}
        self._timer, self._builder = _Process(timing_environment(threads)), _Process(os.environ)

    def bench(
        self, bundle: bytes, workload: Workload, seconds: float = 2.0, thoroughness: Thoroughness = "normal"
    ) -> Report:
        operator, notes = workload.operator, []
        try:
            default = self.default_bundle(operator)
        except RagtuneError as error:
            default = None
            notes.append(f"The default schedule could not be built here: {error}")
        how = (self._threads, seconds, thoroughness) if self._is_on_cpu else (self._device, seconds)
        report: Report = self._timer.call(_bench if self._is_on_cpu else _bench_on_gpu, bundle, default, workload, *how)
        report.notes += notes
        return report

    def bench_alone(self, bundle: bytes, workload: Workload, seconds: float) -> Report:
        """On a GPU, without the default schedule, so that it needs no compiler."""
        report: Report = self._timer.call(_bench_on_gpu, bundle, None, workload, self._device, seconds)
        return report

    def default_bundle(self, operator: Operator) -> bytes:
        if operator not in self._defaults:
            self._defaults[operator] = self._builder.call(_build_default, operator, self._threads, self._device)
        return self._defaults[operator]

    def side_by_side(
        self, bundles: Mapping[str, tuple[bytes, int]], workload: Workload, seconds: float, choice: PeerChoice
    ) -> SideBySide:
        """Each bundle comes with the threads to run it on."""
        found: SideBySide = self._timer.call(_side_by_side, bundles, workload, self._threads, seconds, choice)
        return found

    def roofline(self, bundle: bytes, batches: Sequence[Lengths]) -> Roofline:
        roof: Roofline = self._builder.call(_roofline, bundle, self._threads, batches)
        return roof

    def bench_model(
        self, paths: Sequence[str], originals: Sequence[str], workload: Workload, seconds: float
    ) -> list[Report]:
        if not self._is_on_cpu:
            return [
                self._timer.call(_bench_model_on_gpu, each, originals, workload, self._device, seconds)
                for each in paths
            ]
        return list(self._timer.call(_bench_model, paths, originals, workload, self._threads, seconds))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._timer.close()
        self._builder.close()


def _build_default(operator: Operator, threads: int, device: str) -> bytes:
    backend, target = backend_of(device), get_executor(device).target(device)
    return backend.build(operator, backend.space(operator, target, threads).default, target, threads)


def _bench(*arguments: Any) -> Report:
    from measure.bench.kernel import run_bench

    return run_bench(*arguments)


def _bench_on_gpu(*arguments: Any) -> Report:
    from measure.bench.gpu.kernel import run_bench

    return run_bench(*arguments)


def _bench_model_on_gpu(*arguments: Any) -> Report:
    from measure.bench.gpu.model import run_model_bench

    return run_model_bench(*arguments)


def _side_by_side(*arguments: Any) -> SideBySide:
    from measure.bench.side_by_side import run_side_by_side

    return run_side_by_side(*arguments)


def _roofline(bundle: bytes, threads: int, batches: Sequence[Lengths]) -> Roofline:
    return roofline_of(load_kernel(bundle, threads), batches)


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
