import fcntl
import os
from dataclasses import replace

import pytest
from fpgas import SMALL, arguments, build, error_of, hardware_cache, linear  # noqa: F401

import ragtune
from ragtune.errors import RagtuneError
from tuner.backends.fpga import tools
from tuner.backends.fpga.build import implement
from tuner.backends.fpga.parts import PARTS
from tuner.backends.fpga.plan import estimate

LAYER = linear(16, 16, bias=True, activation="relu")


@pytest.mark.full
def test_yosys_counts_resources_and_a_design_that_does_not_fit_fails(monkeypatch):
    part, kernel = PARTS[SMALL.isa], ragtune.load(implement(build(LAYER)))
    used, counted = kernel.library.provenance["resources"], estimate(kernel.executable.design.hardware, part)
    assert used["dsps"] == counted.dsps == 38 and 8 <= used["block_rams"] <= counted.block_rams
    assert 1000 < used["luts"] < 10_000 and kernel.executable.design.clock == "assumed"
    monkeypatch.setitem(PARTS, part.name, replace(part, room=replace(part.room, luts=1000)))
    with pytest.raises(RagtuneError, match=r"does not fit the xc7z010: by Yosys it needs [\d,]+ LUTs of 1,000"):
        implement(build(LAYER))


@pytest.mark.full
def test_an_open_part_gets_a_bitstream_and_a_real_clock():
    part = PARTS["ice40hx8k"]
    plain = build(LAYER, part.target)
    kernel, arrays = ragtune.load(implement(plain)), arguments(LAYER, [3])
    design, bitstream = kernel.executable.design, kernel.executable.image.bitstream
    assert design.clock == "routed" and 20 < design.clock_mhz < 300
    assert bytes.fromhex("7eaa997e") in bitstream[:100] and len(bitstream) > 100_000
    assert error_of(LAYER, arrays, kernel(**arrays)) < 0.03


def test_the_cache_makes_a_thing_once_and_drops_the_oldest(tmp_path, monkeypatch):
    monkeypatch.setenv("RAGTUNE_HARDWARE_CACHE", str(tmp_path))
    monkeypatch.setattr(tools, "_CACHE_BYTES", 250)
    made = []

    def fetch(key):
        def make(folder):
            made.append(key)
            (folder / "out").write_text(key * 100)
            return ["out"]

        for entry in tmp_path.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        return tools.cached([key], [], make)["out"]

    assert [fetch(key) for key in "abacab"] == [key.encode() * 100 for key in "abacab"]
    assert "".join(made) == "abcb"


def test_an_entry_in_use_stays_and_the_next_oldest_goes(tmp_path, monkeypatch):
    monkeypatch.setenv("RAGTUNE_HARDWARE_CACHE", str(tmp_path))
    monkeypatch.setattr(tools, "_CACHE_BYTES", 250)

    def store(key):
        def make(folder):
            (folder / key).write_text(key * 100)
            return [key]

        tools.cached([key], [], make)
        return next(tmp_path.glob(f"*/{key}")).parent

    oldest, older = store("a"), store("b")
    os.utime(oldest, (0, 1))
    os.utime(older, (0, 2))
    with oldest.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        store("c")
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["a", "c"]


def test_a_missing_program_comes_with_its_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RagtuneError, match=r"apt install yosys verilator g\+\+ nextpnr-ice40 fpga-icestorm"):
        tools.require_for(PARTS["ice40hx8k"])
