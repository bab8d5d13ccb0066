"""A GPU as a board, through CUDA or OpenCL. `RAGTUNE_GPU` says which one, for the worker and its children."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ragtune.runtime.gpu.device import open_device
from ragtune.runtime.gpu.kernel import gpu_target
from workers.probe import Device, memory_bytes

if TYPE_CHECKING:
    from workers.measuring.messages import Task
    from workers.measuring.runner import Candidate


@dataclass(frozen=True)
class Gpu:
    backend: str

    @property
    def device(self) -> str:
        return f"{self.backend}:{os.environ.get('RAGTUNE_GPU', '0')}"

    def probe(self, name: str) -> Device:
        """It offers one CPU, so that the service refuses a job that asks for threads."""
        facts = open_device(self.device).facts
        if self.backend == "cuda":
            from tuner.backends.gpu.nvrtc import check_architecture

            check_architecture(facts.isa)
        kind = "a CPU, not a GPU, through OpenCL" if facts.isa == "opencl-cpu" else facts.isa
        hardware = f"{facts.name}: {kind}, {facts.memory_bytes / 2**30:.0f} GiB"
        memory = min(facts.memory_bytes, memory_bytes())
        return Device(name, gpu_target(self.device), 1, memory, hardware=hardware)

    def candidate(self, task: Task, bundle: bytes) -> Candidate:
        from workers.measuring.on_gpu import GpuCandidate

        return GpuCandidate(task, bundle, self.device)
