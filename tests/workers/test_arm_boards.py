import os
import platform
import sys

import pytest
from machines import MACHINES, machine, write

from measure import throttling
from ragtune import InputError, RagtuneError
from ragtune.runtime.bundle import Bundle
from ragtune.runtime.executors import cpu as runner
from ragtune.runtime.manifest import Library, Manifest
from ragtune.runtime.target import Target, host_flags, host_target
from workers import host
from workers.devices import cpu, device_asked_for
from workers.options import Options


def probe(*words):
    options = Options.parse(["--server=unused", *words])
    return device_asked_for(options).probe(options)


@pytest.fixture
def board(tmp_path, monkeypatch):
    def become(name):
        monkeypatch.setattr(platform, "machine", lambda: "aarch64")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(len(MACHINES[name][2]))))
        return machine(tmp_path, name)

    return become


@pytest.mark.parametrize(
    ("name", "device_class", "extensions", "kibibytes"),
    [
        ("pi4", "cortex-a72-neon", (), (32, 1024)),
        ("pi5", "cortex-a76-neon", ("asimddp",), (64, 512)),
        ("orin", "cortex-a78ae-neon", ("asimddp",), (64, 256)),
        ("graviton2", "neoverse-n1-neon", ("asimddp",), (64, 1024)),
        ("graviton3", "neoverse-v1-neon", ("asimddp", "i8mm", "bf16"), (64, 1024)),
        ("graviton3-old-kernel", "neoverse-v1-no-i8mm-no-bf16-neon", ("asimddp",), (64, 1024)),
        ("rk3588", "cortex-a76-neon", ("asimddp",), (64, 512)),
        ("big-first", "cortex-a72-neon", (), (32, 1024)),
        ("unknown", "aarch64-0x41-0xfff-asimddp-neon", ("asimddp",), (64, 512)),
    ],
)
def test_a_board_knows_its_core_features_and_caches(board, name, device_class, extensions, kibibytes):
    target = host_target(board(name))
    assert (target.device_class, target.extensions) == (device_class, extensions)
    assert (target.l1_bytes >> 10, target.l2_bytes >> 10) == kibibytes


def test_big_and_little_cores_are_different_boards(board):
    root, big, little = board("rk3588"), {4, 5, 6, 7}, {0, 1, 2, 3}
    assert host.default_cores(root) == big
    assert host.parse_core_sets(["big", "little"], root) == [big, little]
    small = host_target(root, little)
    assert (small.device_class, small.l2_bytes) == ("cortex-a55-neon", 128 << 10)
    assert cpu.describe(big, root) == "Radxa ROCK 5B: 4 × cortex-a76 (big), with asimddp; not used: 4 × cortex-a55"
    with pytest.raises(InputError, match="2-5 mixes cortex-a76 and cortex-a55"):
        host.parse_core_sets(["2-5"], root)


def test_a_board_of_one_kind_of_core_uses_them_all(board):
    root = board("pi4")
    assert host.default_cores(root) is None
    assert cpu.describe({0, 1, 2, 3}, root) == "Raspberry Pi 4 Model B Rev 1.4: 4 × cortex-a72"
    with pytest.raises(InputError, match="needs an ARM CPU with big and little cores"):
        host.parse_core_sets(["big"], root)


def test_a_32_bit_system_on_a_64_bit_kernel_is_refused(board, monkeypatch):
    board("pi4")
    monkeypatch.setattr(sys, "maxsize", 2**31 - 1)
    with pytest.raises(InputError, match=r"64-bit.*armv7l"):
        probe()


def test_a_board_picks_its_own_library_then_the_best_instructions_then_a_measured_one(board, monkeypatch):
    root = board("pi5")
    monkeypatch.setattr(runner, "host_flags", lambda: host_flags(root))

    def library(model, flags=(), timing="measured"):
        fields = {"digest": "0" * 64, "threads": 1, "schedule": {}, "generator_version": 1}
        target = Target(arch="aarch64", isa="neon", model=model)
        return Library(target=target, flags=flags, provenance={"timing": timing}, **fields)

    def pick(libraries):
        bundle = Bundle(Manifest.model_construct(libraries=tuple(libraries)), {})
        return runner.EXECUTOR.pick(bundle, host_target(root), 1)

    best_last = [
        library("neoverse-v1", ("i8mm",)),
        library("generic"),
        library("cortex-a72"),
        library("emulated cortex-a76", ("asimddp",), "emulated"),
        library("neoverse-n1", ("asimddp",)),
        library("cortex-a76"),
    ]
    with pytest.raises(RagtuneError, match=r"it is for Linux aarch64 neon \(neoverse-v1\)"):
        pick(best_last[:1])
    for count in range(3, 7):
        assert pick(best_last[:count]) is best_last[count - 1]


FIRMWARE = "devices/platform/soc/soc:firmware/get_throttled"
COOLER, SENSOR = "class/thermal/cooling_device0", "class/hwmon/hwmon2"


@pytest.mark.parametrize(
    ("name", "files", "reasons"),
    [
        ("pi4", {FIRMWARE: "50005"}, ["the supply's voltage is low", "the firmware slows the clock"]),
        ("pi4", {FIRMWARE: "e0000"}, []),
        ("pi5", {f"{SENSOR}/name": "rpi_volt", f"{SENSOR}/in0_lcrit_alarm": 1}, ["the supply's voltage is low"]),
        ("pi5", {f"{COOLER}/type": "pwm-fan", f"{COOLER}/cur_state": 3}, []),
        ("rk3588", {f"{COOLER}/type": "cpufreq-cpu4", f"{COOLER}/cur_state": 2}, ["it is too hot"]),
        (
            "orin",
            {"devices/system/cpu/cpu0/cpufreq/scaling_max_freq": 960000},
            ["the clock is held to 960 of 1510 MHz"],
        ),
        ("graviton3", {}, []),
    ],
)
def test_throttling_is_told_from_what_holds_now(board, name, files, reasons):
    root = board(name)
    for path, text in files.items():
        write(root / "sys", path, text)
    assert throttling.reasons({0}, root) == reasons


def test_throttling_is_remembered_for_a_minute(board, monkeypatch):
    watch = throttling.Throttling(root := board("pi4"))
    seen = []
    for second, bits in [(0, "0"), (10, "8"), (60, "80000"), (71, "80000")]:
        write(root / "sys", FIRMWARE, bits)
        monkeypatch.setattr(throttling.time, "monotonic", lambda second=second: second)
        seen.append(watch.recent())
    assert seen == [None, "it is too hot", "it is too hot", None]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--build-only --no-build", "cannot go with --no-build"),
        ("--build-only --emulate=cortex-a76", "cannot go with --emulate"),
        ("--backend=cuda --no-build", "--no-build is for the cpu back end"),
        ("--backend=cpu:1", "there is no back end 'cpu:1': the choices are cpu, "),
    ],
)
def test_options_that_contradict_each_other_are_refused(words, message):
    with pytest.raises(InputError, match=message):
        probe(*words.split())


def test_a_builder_says_what_it_can_link_and_a_small_board_needs_no_compiler(monkeypatch):
    builder = probe("--build-only")
    assert (builder.role, "aarch64" in builder.builds_for) == ("build", True)
    monkeypatch.setenv("PATH", "")
    small = probe("--no-build")
    assert (small.role, small.builds_for) == ("measure", ())
