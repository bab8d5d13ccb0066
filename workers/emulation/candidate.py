"""A bundle that runs under qemu. It is called as `ragtune.runtime.cpu` describes."""

from __future__ import annotations

import functools
from array import array

import numpy as np

from ragtune.runtime.arguments import Batch
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.cpu import ARGUMENTS, PACKED, POOL_THREADS, SCRATCH, SCRATCH_BYTES
from tuner.ops import program_of
from tuner.ops.samples import work_of
from workers.emulation import core_of
from workers.emulation.guest import Guest
from workers.measuring import timing
from workers.measuring.case import Case
from workers.measuring.guards import Guarded
from workers.measuring.messages import Task
from workers.measuring.runner import Candidate

_FRAME_BYTES = 4096
_MOST_EDGE_WORK = 2e7
"""Multiply-adds. A block's edge beyond this, such as a product of two 768 × 768 matrices, takes qemu many seconds."""
_Block = tuple[int, int]
"""An address in the guest, and a size."""


class EmulatedCandidate(Candidate):
    def __init__(self, task: Task, bundle: bytes) -> None:
        contents, core = read_bundle(bundle), core_of(task.target)
        assert core
        super().__init__(task, contents.manifest)
        (self._library,), self._signature = contents.manifest.libraries, contents.manifest.signature
        program = program_of(task.workload.operator)
        self.edge_lengths = [
            length
            for length in self.edge_lengths
            if work_of(program, dict.fromkeys(program.offsets, np.array([length]))).sum() <= _MOST_EDGE_WORK
        ]
        self._threads, self._guest = min(task.threads, POOL_THREADS), Guest(core)
        binary = contents.binaries[self._library.digest]
        self._run, self._pack = self._guest.load(binary, "ragtune_run", "ragtune_pack")
        self._copies: dict[Guarded, int] = {}
        self._packed: dict[tuple[Guarded, ...], int] = {}
        self._scratch: _Block = (0, 0)
        self._frame_at = self._guest.allocate(_FRAME_BYTES)

    def call(self, case: Case) -> timing.Call:
        self._guest.follow_affinity()
        return functools.partial(self._launch, self._frame(case)) if case.out.array.size else lambda: None

    def run(self, case: Case) -> None:
        self._guest.write(self._copy_of(case.out), case.out.memory.data)
        self.call(case)()
        weights = [case.inputs[name] for name in self._signature.constants]
        for guarded in {case.out, *case.inputs.values()}:
            self._guest.read(self._copy_of(guarded), guarded.memory.data)
            if guarded not in weights:
                self._guest.free(self._copies.pop(guarded))

    def _copy_of(self, guarded: Guarded) -> int:
        if guarded not in self._copies:
            self._copies[guarded] = self._guest.put(guarded.memory.data)
        return self._copies[guarded]

    def _frame(self, case: Case) -> array[int]:
        signature = self._signature
        batch = Batch(signature, case.arrays, {name: values.shape for name, values in case.arrays.items()})
        names = [*(argument.name for argument in signature.inputs), *signature.offsets]
        addresses = [self._copy_of(each) + each.start for each in (case.out, *(case.inputs[name] for name in names))]
        frame = array("q", [self._threads, batch.segments, *[0] * (ARGUMENTS - 2), *addresses, *batch.sizes.values()])
        if weights := tuple(case.inputs[name] for name in self._library.packs):
            if weights not in self._packed:
                self._packed[weights] = self._enter(self._pack, frame, (0, 0))[0]
            frame[PACKED] = self._packed[weights]
        return frame

    def _launch(self, frame: array[int]) -> None:
        self._scratch = self._enter(self._run, frame, self._scratch)

    def _enter(self, function: int, frame: array[int], scratch: _Block) -> _Block:
        """Returns the scratch, which grows if the library asks for more."""
        while True:
            frame[SCRATCH], frame[SCRATCH_BYTES] = scratch
            self._guest.write(self._frame_at, frame.tobytes())
            if not (needed := self._guest.call(function, self._frame_at)):
                return scratch
            self._guest.free(scratch[0])
            scratch = self._guest.allocate(needed), needed
