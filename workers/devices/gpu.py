"""A GPU as a board, through CUDA or OpenCL. Its bundles go through the runner that users' calls go through.

A fault leaves a CUDA context unusable. It is raised here like any other failure, after which the child is replaced.
"""

from __future__ import annotations

from typing import ClassVar, Final

import numpy as np

from measure import timing
from measure.case import Case
from measure.guards import Guarded
from measure.padding import PaddedCase
from ragtune.runtime.executors.gpu.device import CUDA, OPENCL, GpuApi, GpuTensor, Queue
from ragtune.runtime.executors.gpu.executor import GpuExecutable
from ragtune.runtime.executors.gpu.runner import GpuCall, Memory
from ragtune.runtime.manifest import Manifest
from ragtune.runtime.model import Model
from ragtune.runtime.model_bundle import LooseModel
from ragtune.runtime.target import Target
from tuner.backends import get_backend
from tuner.ops import program_of
from tuner.ops.samples import sample_inputs, with_small_tables
from workers.board import Board, memory_bytes
from workers.devices.base import BoardDevice
from workers.measuring.candidate import Candidate
from workers.measuring.messages import Task
from workers.options import Options


class GpuCandidate(Candidate):
    load_seconds = 120.0
    """A driver compiles as it loads."""
    thins = False

    def _load(self, bundle: bytes) -> Manifest:
        manifest = super()._load(bundle)
        assert isinstance(self._kernel.executable, GpuExecutable)
        self._gpu = self._kernel.executable
        # A driver may compile at the first launch, which must count as loading and not as a slow call.
        program = with_small_tables(program_of(self.task.workload.operator))
        ones = np.ones(program.segments or 1, np.int64)
        self._kernel(**sample_inputs(program, dict.fromkeys(program.offsets, ones)))
        self._weights: dict[Guarded, GpuTensor] = {}
        self._packed: dict[tuple[Guarded, ...], Memory] = {}
        return manifest

    def run(self, case: Case) -> None:
        with self._gpu.device.queue(self._gpu.stream) as queue:
            blocks = self._upload(queue, case)
            self._prepare(queue, case, blocks).enqueue()
            for guarded in blocks.keys() - self._weights.keys():
                queue.download(blocks[guarded], guarded.memory)

    def fetch_weights(self) -> None:
        with self._gpu.device.queue(self._gpu.stream) as queue:
            for guarded, block in self._weights.items():
                queue.download(block, guarded.memory)

    def call(self, case: Case | PaddedCase) -> timing.Call:
        """Only the kernels are timed. Their arguments are on the device already, and the weights are packed."""
        with self._gpu.device.queue(self._gpu.stream) as queue:
            return timing.SelfTimed(self._prepare(queue, case, self._upload(queue, case)).timer())

    def _upload(self, queue: Queue, case: Case | PaddedCase) -> dict[Guarded, GpuTensor]:
        """Weights stay there."""
        signature = self.manifest.signature
        arrays = [*(case.inputs[each.name] for each in signature.inputs), *case.outs]
        blocks = {guarded: self._weights.get(guarded) or queue.upload(guarded.memory) for guarded in arrays}
        self._weights |= {case.inputs[name]: blocks[case.inputs[name]] for name in signature.constants}
        return blocks

    def _prepare(self, queue: Queue, case: Case | PaddedCase, blocks: dict[Guarded, GpuTensor]) -> GpuCall:
        def window(guarded: Guarded) -> GpuTensor:
            return queue.window(blocks[guarded], guarded.start, guarded.array.shape, guarded.array.dtype.name)

        signature, runner = self.manifest.signature, self._gpu.runner
        inputs = {each.name: window(case.inputs[each.name]) for each in signature.inputs}
        offsets = {name: case.arrays[name] for name in (*signature.offsets, *signature.named_sizes)}
        batch = runner.batch(offsets, {name: tensor.shape for name, tensor in inputs.items()})
        weights = tuple(case.inputs[name] for name in sorted(runner.packs))
        if weights not in self._packed:
            self._packed[weights] = runner.pack(queue, inputs)
        return runner.prepare(queue, batch, inputs, offsets, *map(window, case.outs), packed=self._packed[weights])


class Gpu(BoardDevice):
    api: GpuApi
    has_variants = True
    candidate: ClassVar[type[Candidate]] = GpuCandidate

    def probe(self, options: Options) -> Board:
        target, facts = super().probe(options).target, self.api.open(self.name).facts
        kind = "a CPU, not a GPU, through OpenCL" if facts.isa == "opencl-cpu" else facts.isa
        hardware = f"{facts.name}: {kind}, {facts.memory_bytes / 2**30:.0f} GiB"
        get_backend(target.backend).require_compiler()
        timed: Final = "emulated" if target.is_emulated else "measured"
        return Board(target, 1, min(facts.memory_bytes, memory_bytes()), timed, hardware)

    def load_model(self, source: LooseModel, task: Task) -> Model:
        return Model(source, device=self.name)


class OpenCl(Gpu):
    api = OPENCL

    def pass_tokens(self, target: Target) -> int:
        """A CPU runs kernels that are shaped for a GPU at a hundredth of its own speed."""
        return 128 if target.isa == "opencl-cpu" else super().pass_tokens(target)


class Cuda(Gpu):
    api = CUDA


class InterpretedCandidate(GpuCandidate):
    slowest_rate = 2e4
    is_brief = thins = True


class InterpretedCuda(Cuda):
    candidate = InterpretedCandidate
    model_work = 3e8
