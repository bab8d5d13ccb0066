"""A bundle that runs under qemu. It is called as `ragtune.runtime.executors.cpu.convention` describes."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Iterable

import numpy as np

from measure import timing
from measure.case import Case
from measure.guards import Guarded
from measure.padding import PaddedCase
from ragtune.runtime.arguments import Batch
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.executors.cpu.convention import PACKED, POOL_THREADS, make_frame
from ragtune.runtime.manifest import Manifest
from ragtune.runtime.target import EMULATED
from tuner.ops import program_of
from tuner.ops.samples import work_of
from workers.devices.emulated.guest import NO_SCRATCH, Guest, core_named
from workers.measuring.candidate import Candidate

_MOST_EDGE_WORK = 2e7
"""Multiply-adds. A block's edge beyond this, such as a product of two 768 × 768 matrices, takes qemu many seconds."""


class EmulatedCandidate(Candidate):
    slowest_rate = Candidate.slowest_rate / 100
    is_brief = True

    def _load(self, bundle: bytes) -> Manifest:
        contents, core = read_bundle(bundle), core_named(self.task.target.model.removeprefix(EMULATED))
        (self._library,), self._signature = contents.manifest.libraries, contents.manifest.signature
        self._threads, self._guest = min(self.task.threads, POOL_THREADS), Guest(core)
        binary = contents.binaries[self._library.digest]
        addresses = self._guest.load(binary, "ragtune_run", "ragtune_pack")
        self._run, self._pack = (functools.partial(self._guest.call, each) for each in addresses)
        self._copies: dict[Guarded, int] = {}
        self._packed: dict[tuple[Guarded, ...], int] = {}
        self._scratch = NO_SCRATCH
        return contents.manifest

    def edge_lengths(self) -> list[int]:
        program = program_of(self.task.workload.operator)
        return [
            length
            for length in super().edge_lengths()
            if work_of(program, dict.fromkeys(program.offsets, np.array([length]))).sum() <= _MOST_EDGE_WORK
        ]

    def call(self, case: Case | PaddedCase) -> timing.Call:
        self._guest.follow_affinity()
        if not any(out.array.size for out in case.outs):
            return lambda: None
        return functools.partial(self._launch, self._frame(case))

    def run(self, case: Case) -> None:
        for out in case.outs:
            self._guest.write(self._copy_of(out), out.memory.data)
        self.call(case)()
        weights = [case.inputs[name] for name in self._signature.constants]
        for guarded in {*case.outs, *case.inputs.values()}:
            self._guest.read(self._copy_of(guarded), guarded.memory.data)
            if guarded not in weights:
                self._guest.free(self._copies.pop(guarded))

    def _copy_of(self, guarded: Guarded) -> int:
        if guarded not in self._copies:
            self._copies[guarded] = self._guest.put(guarded.memory.data)
        return self._copies[guarded]

    def _frame(self, case: Case | PaddedCase) -> array[int]:
        signature = self._signature
        batch = Batch(signature, case.arrays, {name: values.shape for name, values in case.arrays.items()})

        def addresses(arrays: Iterable[Guarded]) -> list[int]:
            return [self._copy_of(each) + each.start for each in arrays]

        frame = make_frame(
            threads=self._threads,
            segments=batch.segments,
            outputs=addresses(case.outs),
            inputs=addresses(case.inputs[argument.name] for argument in signature.inputs),
            offsets=addresses(case.inputs[name] for name in signature.offsets),
            sizes=batch.sizes.values(),
        )
        if weights := tuple(case.inputs[name] for name in self._library.packs):
            if weights not in self._packed:
                self._packed[weights] = self._guest.enter(self._pack, frame, NO_SCRATCH)[0]
            frame[PACKED] = self._packed[weights]
        return frame

    def _launch(self, frame: array[int]) -> None:
        self._scratch = self._guest.enter(self._run, frame, self._scratch)
