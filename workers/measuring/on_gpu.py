"""A bundle that runs on a GPU, through the runner that users' calls go through.

A fault leaves a CUDA context unusable. It is raised here like any other failure, after which the child is replaced.
"""

from __future__ import annotations

from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.gpu.device import Queue, Tensor
from ragtune.runtime.gpu.kernel import GpuKernel
from ragtune.runtime.gpu.runner import Call
from tuner.ops import program_of
from tuner.ops.samples import sample_inputs, with_small_tables
from workers.measuring import timing
from workers.measuring.case import Case
from workers.measuring.guards import Guarded
from workers.measuring.messages import Task
from workers.measuring.runner import Candidate


class GpuCandidate(Candidate):
    def __init__(self, task: Task, bundle: bytes, device: str) -> None:
        self._kernel = GpuKernel(read_bundle(bundle), device)
        super().__init__(task, self._kernel.manifest)
        # A driver may compile at the first launch, which must count as loading and not as a slow call.
        program = with_small_tables(program_of(task.workload.operator))
        lengths = task.workload.draw(program.segments or 1, 1, 0)[0]
        self._kernel(**sample_inputs(program, {name: each * 0 + 1 for name, each in lengths.items()}))
        self._weights: dict[Guarded, Tensor] = {}

    def run(self, case: Case) -> None:
        with self._kernel.device.queue(self._kernel.stream) as queue:
            blocks = self._upload(queue, case)
            self._prepare(queue, case, blocks).enqueue()
            for guarded, block in blocks.items():
                queue.download(block, guarded.memory)

    def call(self, case: Case) -> timing.Call:
        """Only the kernels are timed. Their arguments are on the device already."""
        with self._kernel.device.queue(self._kernel.stream) as queue:
            blocks = self._upload(queue, case, self._weights)
            constants = (case.inputs[name] for name in self._kernel.manifest.signature.constants)
            self._weights |= {guarded: blocks[guarded] for guarded in constants}
            return timing.SelfTimed(self._prepare(queue, case, blocks).timer())

    def _upload(self, queue: Queue, case: Case, there: dict[Guarded, Tensor] | None = None) -> dict[Guarded, Tensor]:
        arrays = [*(case.inputs[each.name] for each in self._kernel.manifest.signature.inputs), case.out]
        return {guarded: (there or {}).get(guarded) or queue.upload(guarded.memory) for guarded in arrays}

    def _prepare(self, queue: Queue, case: Case, blocks: dict[Guarded, Tensor]) -> Call:
        def window(guarded: Guarded) -> Tensor:
            return queue.window(blocks[guarded], guarded.start, guarded.array.shape, guarded.array.dtype.name)

        signature, runner = self._kernel.manifest.signature, self._kernel.runner
        inputs = {each.name: window(case.inputs[each.name]) for each in signature.inputs}
        offsets = {name: case.arrays[name] for name in signature.offsets}
        batch = runner.batch(offsets, {name: tensor.shape for name, tensor in inputs.items()})
        return runner.prepare(queue, batch, inputs, offsets, window(case.out))
