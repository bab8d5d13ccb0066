"""A GPU as a board, through CUDA or OpenCL. Its bundles go through the runner that users' calls go through.

A fault leaves a CUDA context unusable. It is raised here like any other failure, after which the child is replaced.
"""

from __future__ import annotations

import numpy as np

from measure import timing
from measure.case import Case
from measure.guards import Guarded
from measure.padding import PaddedCase
from ragtune.runtime.executors.gpu.device import CUDA, OPENCL, GpuApi, GpuTensor, Queue
from ragtune.runtime.executors.gpu.executor import GpuExecutable
from ragtune.runtime.executors.gpu.runner import GpuCall
from ragtune.runtime.manifest import Manifest
from tuner.ops import program_of
from tuner.ops.samples import sample_inputs, with_small_tables
from workers.board import Board, memory_bytes
from workers.devices.base import BoardDevice
from workers.measuring.candidate import Candidate
from workers.options import Options


class GpuCandidate(Candidate):
    load_seconds = 120.0
    """A driver compiles as it loads."""

    def _load(self, bundle: bytes) -> Manifest:
        manifest = super()._load(bundle)
        assert isinstance(self._kernel.executable, GpuExecutable)
        self._gpu = self._kernel.executable
        # A driver may compile at the first launch, which must count as loading and not as a slow call.
        program = with_small_tables(program_of(self.task.workload.operator))
        lengths = self.task.workload.draw(program.segments or 1, 1, 0)[0]
        self._kernel(**sample_inputs(program, {name: np.ones_like(each) for name, each in lengths.items()}))
        self._weights: dict[Guarded, GpuTensor] = {}
        return manifest

    def run(self, case: Case) -> None:
        with self._gpu.device.queue(self._gpu.stream) as queue:
            blocks = self._upload(queue, case)
            self._prepare(queue, case, blocks).enqueue()
            for guarded, block in blocks.items():
                queue.download(block, guarded.memory)

    def call(self, case: Case | PaddedCase) -> timing.Call:
        """Only the kernels are timed. Their arguments are on the device already."""
        with self._gpu.device.queue(self._gpu.stream) as queue:
            blocks = self._upload(queue, case, self._weights)
            constants = (case.inputs[name] for name in self.manifest.signature.constants)
            self._weights |= {guarded: blocks[guarded] for guarded in constants}
            return timing.SelfTimed(self._prepare(queue, case, blocks).timer())

    def _upload(
        self, queue: Queue, case: Case | PaddedCase, there: dict[Guarded, GpuTensor] | None = None
    ) -> dict[Guarded, GpuTensor]:
        arrays = [*(case.inputs[each.name] for each in self.manifest.signature.inputs), *case.outs]
        return {guarded: (there or {}).get(guarded) or queue.upload(guarded.memory) for guarded in arrays}

    def _prepare(self, queue: Queue, case: Case | PaddedCase, blocks: dict[Guarded, GpuTensor]) -> GpuCall:
        def window(guarded: Guarded) -> GpuTensor:
            return queue.window(blocks[guarded], guarded.start, guarded.array.shape, guarded.array.dtype.name)

        signature, runner = self.manifest.signature, self._gpu.runner
        inputs = {each.name: window(case.inputs[each.name]) for each in signature.inputs}
        offsets = {name: case.arrays[name] for name in (*signature.offsets, *signature.named_sizes)}
        batch = runner.batch(offsets, {name: tensor.shape for name, tensor in inputs.items()})
        return runner.prepare(queue, batch, inputs, offsets, *map(window, case.outs))


class Gpu(BoardDevice):
    api: GpuApi
    has_variants = True
    candidate = GpuCandidate

    def probe(self, options: Options) -> Board:
        target, facts = super().probe(options).target, self.api.open(self.name).facts
        kind = "a CPU, not a GPU, through OpenCL" if facts.isa == "opencl-cpu" else facts.isa
        hardware = f"{facts.name}: {kind}, {facts.memory_bytes / 2**30:.0f} GiB"
        return Board(target, 1, min(facts.memory_bytes, memory_bytes()), hardware=hardware)


class OpenCl(Gpu):
    api = OPENCL


class Cuda(Gpu):
    api = CUDA
