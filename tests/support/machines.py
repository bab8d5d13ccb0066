"""/proc and /sys as ARM and hybrid machines have them, written from the kernel's formats and not copied."""

BASE = "fp asimd evtstrm crc32 cpuid"
V82 = "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"
V84 = f"{V82} jscvt fcma sha3 sm3 sm4 sha512 sve asimdfhm dit uscat ilrcpc flagm svei8mm svebf16 i8mm bf16 dgh rng"

# The board's name, its features, and for each CPU: the part, its capacity, its top clock in MHz, and its caches.
MACHINES = {
    "pi4": ("Raspberry Pi 4 Model B Rev 1.4", BASE, [("0xd08", 1024, 1800, None)] * 4),
    "pi5": ("Raspberry Pi 5 Model B Rev 1.0", V82, [("0xd0b", 1024, 2400, ("64K", "512K"))] * 4),
    "orin": ("NVIDIA Jetson Orin Nano Developer Kit", V82, [("0xd42", 1024, 1510, ("64K", "256K"))] * 6),
    "graviton2": (None, V82, [("0xd0c", 1024, None, ("64K", "1024K"))] * 2),
    "graviton3": (None, V84, [("0xd40", 1024, None, ("64K", "1024K"))] * 2),
    "graviton3-old-kernel": (None, V82, [("0xd40", None, None, None)] * 2),
    "rk3588": (
        "Radxa ROCK 5B",
        V82,
        [("0xd05", 414, 1800, ("32K", "128K"))] * 4
        + [("0xd0b", 1024, 2352, ("64K", "512K"))] * 2
        + [("0xd0b", 1002, 2304, ("64K", "512K"))] * 2,
    ),
    "big-first": ("A board", BASE, [("0xd08", None, 2000, None)] * 2 + [("0xd03", None, 1400, None)] * 4),
    "unknown": (None, V82, [("0xfff", None, None, None)]),
}


def write(root, path, text):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(f"{text}\n")


def machine(root, name):
    board, features, cpus = MACHINES[name]
    entries = []
    for number, (part, capacity, megahertz, caches) in enumerate(cpus):
        named = "model name\t: ARMv8 Processor rev 1 (v8l)\n" if name == "orin" else ""
        entries.append(
            f"processor\t: {number}\n{named}BogoMIPS\t: 108.00\nFeatures\t: {features}\nCPU implementer\t: 0x41\n"
            f"CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: {part}\nCPU revision\t: 1\n"
        )
        folder = root / f"sys/devices/system/cpu/cpu{number}"
        if capacity:
            write(folder, "cpu_capacity", capacity)
        for file in ("cpuinfo_max_freq", "scaling_max_freq") if megahertz else ():
            write(folder, f"cpufreq/{file}", megahertz * 1000)
        sizes = ("16K", *caches) if caches else (None,) * 3
        for index, (level, kind, size) in enumerate(
            zip((1, 1, 2), ("Instruction", "Data", "Unified"), sizes, strict=True)
        ):
            for file, text in {"level": level, "type": kind, **({"size": size} if size else {})}.items():
                write(folder, f"cache/index{index}/{file}", text)
    if name.startswith("pi"):
        entries.append(f"Revision\t: d03114\nSerial\t\t: 10000000aaaaaaaa\nModel\t\t: {board}\n")
    write(root, "proc/cpuinfo", "\n".join(entries))
    if board:
        write(root, "proc/device-tree/model", f"{board}\0")
    return root


def hybrid_machine(root):
    """A Core i5-12600K: six P-cores with two threads each, and then four E-cores."""
    fields = "cpu family\t: 6\nmodel\t\t: 151\nmodel name\t: 12th Gen Intel(R) Core(TM) i5-12600K\n"
    flags = "flags\t\t: sse2 avx2 fma f16c bmi2 avx_vnni\n"
    write(root, "proc/cpuinfo", "\n".join(f"processor\t: {number}\n{fields}{flags}" for number in range(16)))
    write(root, "sys/devices/cpu_core/cpus", "0-11")
    write(root, "sys/devices/cpu_atom/cpus", "12-15")
    for number in range(16):
        for file, text in {"level": 2, "type": "Unified", "size": "1280K" if number < 12 else "2048K"}.items():
            write(root, f"sys/devices/system/cpu/cpu{number}/cache/index2/{file}", text)
    return root
