"""A process under qemu-aarch64, whose memory and functions are reached over a pipe. guest.c is its program."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import struct
import subprocess
import tempfile
import weakref
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NoReturn

from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.arm import CORES, Core
from ragtune.runtime.executors.cpu.convention import SCRATCH, SCRATCH_BYTES
from ragtune.runtime.native import memory_file
from ragtune.toolchain import c_compiler

_ALLOCATE, _FREE, _WRITE, _READ, _LOAD, _CALL = range(6)
_QEMU_NAMES = ("qemu-aarch64", "qemu-aarch64-static")
_STAND_INS = {(): "cortex-a57", ("asimddp",): "neoverse-n1"}
"""For a core that qemu has no model of, one with the same instructions."""
_FRAME_BYTES = 4096
Block = tuple[int, int]
"""An address in the guest, and a size."""
NO_SCRATCH: Block = (0, 0)


def core_named(name: str) -> Core:
    cores = {core.name: core for core in CORES.values()}
    if name not in cores:
        raise InputError(f"there is no core {name!r} to emulate: the choices are {', '.join(sorted(cores))}")
    return cores[name]


class Guest:
    """It ends when it is closed or collected, or when this process ends."""

    def __init__(self, core: Core) -> None:
        command = _command(core)
        self._files = contextlib.ExitStack()
        self._errors = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (`close` closes it)
        self._process = subprocess.Popen(
            [*command, self._file(_program())], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors
        )
        assert self._process.stdin and self._process.stdout
        self._requests: IO[bytes] = self._process.stdin
        self._answers: Any = self._process.stdout
        self.close = weakref.finalize(self, _end, self._process, self._files)

    def allocate(self, size: int) -> int:
        return self._ask(_ALLOCATE, 0, size)

    def free(self, address: int) -> None:
        self._ask(_FREE, address)

    def write(self, address: int, content: bytes | memoryview) -> None:
        self._ask(_WRITE, address, len(content), content)

    def put(self, content: bytes | memoryview) -> int:
        """The address of a new copy."""
        address = self.allocate(len(content))
        self.write(address, content)
        return address

    def read(self, address: int, into: memoryview) -> None:
        self._ask(_READ, address, len(into), into=into)

    def load(self, library: bytes, *names: str) -> list[int]:
        """The addresses of these functions, each of which takes one number and gives one."""
        path = self.put(f"{self._file(library)}\0".encode())
        return [self._ask(_LOAD, path, self.put(f"{name}\0".encode())) for name in names]

    def call(self, function: int, argument: int) -> int:
        return self._ask(_CALL, function, argument)

    def enter(self, function: Callable[[int], int], frame: array[int], scratch: Block) -> Block:
        """Call a library with a frame. Returns the scratch, which grows if the library asks for more."""
        while True:
            frame[SCRATCH], frame[SCRATCH_BYTES] = scratch
            self.write(self._frame, frame.tobytes())
            if not (needed := function(self._frame)):
                return scratch
            self.free(scratch[0])
            scratch = self.allocate(needed), needed

    @functools.cached_property
    def _frame(self) -> int:
        return self.allocate(_FRAME_BYTES)

    def follow_affinity(self) -> None:
        """Move to the CPUs that this process has now."""
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{self._process.pid}/task"):
                os.sched_setaffinity(int(thread), os.sched_getaffinity(0))

    def _file(self, content: bytes) -> str:
        """A path to it in memory, so that nothing is left behind when this process is killed."""
        file = self._files.enter_context(memory_file(content))
        return f"/proc/{os.getpid()}/fd/{file.fileno()}"

    def _ask(
        self,
        verb: int,
        address: int,
        number: int = 0,
        content: bytes | memoryview = b"",
        into: memoryview | None = None,
    ) -> int:
        with contextlib.suppress(BrokenPipeError):
            self._requests.write(struct.pack("<3q", verb, address, number))
            self._requests.write(content)
            self._requests.flush()
        if into is not None:
            self._answers.readinto(into)
        answer = self._answers.read(8)
        return int.from_bytes(answer, "little", signed=True) if len(answer) == 8 else self._report_death()

    def _report_death(self) -> NoReturn:
        status = self._process.wait()
        ending = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        self._errors.seek(0)
        words = self._errors.read(1000).decode(errors="replace").strip()
        raise RagtuneError(f"under qemu, it {ending}" + (f": {words}" if words else ""))


def _end(process: subprocess.Popen[bytes], files: contextlib.ExitStack) -> None:
    with files, contextlib.suppress(BrokenPipeError), process:
        process.kill()


@functools.cache
def _command(core: Core) -> list[str]:
    qemu = next(filter(None, map(shutil.which, _QEMU_NAMES)), None)
    if qemu is None:
        raise RagtuneError("emulating a board needs qemu-aarch64: run `apt install qemu-user`")
    roots = filter(None, (os.environ.get("QEMU_LD_PREFIX"), "/usr/aarch64-linux-gnu", "/"))
    root = next((root for root in roots if Path(root, "lib/ld-linux-aarch64.so.1").exists()), None)
    if root is None:
        raise RagtuneError(
            "emulating a board needs aarch64's C library: run `apt install libc6-arm64-cross`, or set QEMU_LD_PREFIX"
        )
    models = subprocess.run([qemu, "-cpu", "help"], capture_output=True, text=True, check=False).stdout.split()
    model = next((name for name in (core.name, _STAND_INS.get(core.features)) if name in models), "max")
    return [qemu, "-L", root, "-cpu", str(model)]


@functools.cache
def _program() -> bytes:
    with tempfile.TemporaryDirectory(prefix="ragtune-") as folder:
        built = Path(folder, "guest")
        command = [*c_compiler("aarch64"), "-O1", str(Path(__file__).with_suffix(".c")), "-o", str(built), "-ldl"]
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
        if done.returncode:
            raise RagtuneError(f"emulating a board needs `apt install libc6-dev-arm64-cross`: {done.stderr[-500:]}")
        return built.read_bytes()
