"""The board's transport has not met a board. Here files stand for a UIO device, with the simulator behind them."""

import contextlib
import mmap
import threading
import time

import numpy as np
import pytest
from fpgas import CHAIN, FOLDING, arguments, build, hardware_cache, kernel_of, linear  # noqa: F401

from ragtune.errors import BundleError, InputError, RagtuneError
from ragtune.runtime.executors.fpga import transport
from ragtune.runtime.executors.fpga.driver import FpgaDevice
from ragtune.runtime.executors.fpga.isa import Op, Register, encode
from ragtune.runtime.executors.fpga.simulator import Simulator
from ragtune.runtime.executors.fpga.transport import MappedTransport

LAYER = linear(70, 45, bias=True, activation="silu")
BASE, SIZE = 0x1E00_0000, 1 << 20


@contextlib.contextmanager
def board(root, image):
    """Yields an event that stops its clock."""
    facts = root / "sys/class/uio/uio3/maps/map1"
    facts.mkdir(parents=True)
    (facts / "addr").write_text(f"{BASE:#018x}\n")
    (facts / "size").write_text(f"{SIZE:#018x}\n")
    (root / "dev").mkdir()
    mapping = np.memmap(root / "dev/uio3", np.uint8, "w+", shape=mmap.PAGESIZE + SIZE)
    page, simulator = (
        mapping[: mmap.PAGESIZE].view(np.uint32),
        Simulator(image, mapping[mmap.PAGESIZE :].view(np.uint64), BASE),
    )
    page[Register.IDENTITY // 4], stopped = simulator.read(Register.IDENTITY), threading.Event()

    def bridge():
        while not stopped.is_set():
            if (ticket := int(page[Register.TICKET // 4])) != page[Register.FINISHED // 4]:
                for register in (Register.PROGRAM, Register.TICKET):
                    simulator.write(register, int(page[register // 4]))
                simulator.wait(ticket, 10**7)
                for register in (Register.CYCLES, Register.CYCLES_HIGH, Register.FAULTS, Register.FINISHED):
                    page[register // 4] = simulator.read(register)
            time.sleep(0.001)

    thread = threading.Thread(target=bridge)
    thread.start()
    try:
        yield stopped
    finally:
        stopped.set()
        thread.join()


@pytest.mark.parametrize(("operator", "knobs"), [(LAYER, {}), (CHAIN, FOLDING)], ids=["array", "dataflow"])
def test_a_mapped_device_gives_the_simulators_results_and_cycles(tmp_path, operator, knobs):
    direct, mapped = kernel_of(operator, **knobs), kernel_of(operator, **knobs)
    with board(tmp_path, direct.executable.image):
        mapped.executable.device = FpgaDevice(MappedTransport("uio3", tmp_path), direct.executable.design.hardware)
        for seed in range(2):
            arrays = arguments(operator, [33, 0, 8], seed)
            assert np.array_equal(mapped(**arrays), direct(**arrays))
            assert mapped.cycles == direct.cycles


def test_a_board_that_is_taken_holds_another_design_or_hangs_is_reported(tmp_path, monkeypatch):
    kernel = kernel_of(LAYER)
    with board(tmp_path, kernel.executable.image):
        mapped = MappedTransport("uio3", tmp_path)
        with pytest.raises(InputError, match="is in use"):
            MappedTransport("uio3", tmp_path)
        with pytest.raises(BundleError, match="load its bitstream"):
            FpgaDevice(mapped, kernel_of(CHAIN, **FOLDING).executable.design.hardware)
        device = FpgaDevice(mapped, kernel.executable.design.hardware)
    monkeypatch.setattr(transport, "_GRACE_SECONDS", 0.01)
    with pytest.raises(RagtuneError, match="has hung"):
        device.run(encode(Op.END), 1000)


class DeviceMemory(np.ndarray):
    """Refuses what NumPy would do with `memcpy`, whose unaligned accesses are bus errors on arm64."""

    def __setitem__(self, key, values):
        assert self[key].size < 2 or not self[key].flags.c_contiguous
        super().__setitem__(key, values)

    def copy(self):
        raise AssertionError("the device's memory was read in one piece")


def test_a_boards_memory_is_copied_a_word_at_a_time():
    kernel, arrays = kernel_of(LAYER), arguments(LAYER, [33, 0, 8])
    simulator = Simulator(kernel.executable.image, np.zeros(SIZE // 8, np.uint64).view(DeviceMemory), BASE)
    strict = kernel_of(LAYER)
    strict.executable.device = FpgaDevice(simulator, kernel.executable.design.hardware)
    assert np.array_equal(strict(**arrays), kernel(**arrays))


def test_a_missing_device_is_named(tmp_path):
    with pytest.raises(InputError, match="uio7 is not a UIO device"):
        MappedTransport("uio7", tmp_path)


def test_faults_reach_the_caller_and_the_device_goes_on():
    kernel, arrays = kernel_of(LAYER), arguments(LAYER, [5])
    before = kernel(**arrays)
    multiply = encode(Op.MULTIPLY, inputs=0, weights=0, parameters=0, last_row=1, last_block=0, last_step=0)
    store = encode(Op.REQUANTISE, gate=0, wide=0) + encode(Op.STORE, address=0, last_row=0, words=1, stride=0)
    for program, message in [
        (encode(Op.LOAD, buffer=0, stage=0, pending=0, line=0, address=0, words=4), "refused a read"),
        (store + multiply, "refused a write"),
        (b"\7" * 16, "instruction was unknown"),
    ]:
        with pytest.raises(RagtuneError, match=message):
            kernel.executable.device.run(program + encode(Op.END), 10_000)
    assert np.array_equal(kernel(**arrays), before)
