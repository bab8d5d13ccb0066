"""The FPGA's figures, all in simulated cycles. Every run is checked bit for bit against the integer reference.

python -m benchmarks.fpga bundle BUNDLE LENGTHS    its multipliers' share on real tokens, and against padded batches
python -m benchmarks.fpga table LENGTHS            cycles against resources, for a feed-forward block
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from ragtune import Workload
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.loading import load_kernel
from tuner.backends.fpga.backend import FpgaBackend
from tuner.backends.fpga.build import implement
from tuner.backends.fpga.chains import chain_operator
from tuner.backends.fpga.parts import DEFAULT_PART, Resources, part_named
from workers.devices.fpga.batches import row_work
from workers.devices.fpga.runner import Testbench
from workers.measuring import Task

ARRAYS = ((8, 4), (8, 8), (16, 8), (16, 12))
FOLDINGS = ((8, 2), (8, 4), (16, 4), (8, 12))
"""Depth and columns, for each of the two stages."""


def batches_from(path: Path, size: int, count: int) -> list[np.ndarray]:
    lengths = np.loadtxt(path, np.int64)
    return list(np.random.default_rng(0).choice(lengths, (count, size), replace=False))


def task_of(operator, target, lengths) -> Task:
    shapes = {"batch_size": len(lengths), "lengths": lengths.tolist()}
    return Task(Workload.parse({"operator": operator.canonical(), "shapes": shapes}), target)


def against_padding(bundle: bytes, batches: list[np.ndarray]) -> None:
    kernel = load_kernel(bundle, device="fpga")
    manifest, library = kernel.manifest, kernel.library
    task = task_of(manifest.operator, library.target, batches[0])
    bench = Testbench(task, bundle)
    multipliers, totals = bench.design.hardware.multipliers, np.zeros(3)
    print(f"{library.schedule}\n{multipliers} multipliers on the {library.target.isa}\n")
    print("| Tokens | Longest | Simulated cycles | Multipliers on real tokens | Padded | Padded over ragged |")
    print("|---|---|---|---|---|---|")

    def show(longest: object, tokens: float, ragged: float, padded: float) -> None:
        share = tokens * row_work(task.workload) / (ragged * multipliers)
        print(f"| {tokens:,.0f} | {longest} | {ragged:,.0f} | {share:.1%} | {padded:,.0f} | {padded / ragged:.2f} |")

    for lengths in batches:
        counts = lengths.sum(), bench.run(lengths)[0], bench.run(np.full_like(lengths, lengths.max()))[0]
        show(lengths.max(), *counts)
        totals += counts
    show("all", *totals)


def table(lengths: np.ndarray, widths: list[int], part_name: str, most: int) -> None:
    """The array runs the two layers in turn, with the host between them. Only the device's cycles count."""
    backend, target = FpgaBackend(), part_named(part_name).target
    chain = chain_operator(widths, [True, True], ["gelu", "none"])
    layers = [
        {"kind": "linear", "in_features": k, "out_features": n, "bias": True, "activation": name, "precision": "int8"}
        for k, n, name in zip(widths, widths[1:], ("gelu", "none"), strict=False)
    ]
    linears = [
        Workload.parse({"operator": each, "shapes": {"batch_size": 1, "lengths": [1]}}).operator for each in layers
    ]
    designs = [
        (f"array, {d} × {c}", linears, {"depth": d, "columns": c, "lanes": 1 + (c > 8 or d > 8)}) for d, c in ARRAYS
    ]
    designs = designs[:most] + [
        (f"dataflow, 2 of {d} × {c}", [chain], {"depth0": d, "columns0": c, "depth1": d, "columns1": c})
        for d, c in FOLDINGS[:most]
    ]
    print(f"{' → '.join(map(str, widths))}, {lengths.sum():,} tokens, on the {part_name}\n")
    print("| Design | Multipliers | Simulated cycles | Busy | LUTs | Flip-flops | DSPs | Block RAMs | MHz |")
    print("|---|---|---|---|---|---|---|---|---|")
    for name, operators, knobs in designs:
        cycles = work = 0
        for operator in operators:
            task = task_of(operator, target, lengths)
            bundle = backend.build(operator, backend.space(operator, target, 1).parse(knobs), target, 1)
            bench = Testbench(task, bundle)
            cycles, work = cycles + bench.run(lengths)[0], work + lengths.sum() * row_work(task.workload)
        found = read_bundle(implement(bundle)).manifest.libraries[0].provenance
        used, multipliers = Resources(**found["resources"]), bench.design.hardware.multipliers
        cells = [name, multipliers, f"{cycles:,}", f"{work / cycles / multipliers:.1%}", f"{used.luts:,}"]
        cells += [
            f"{used.flip_flops:,}",
            used.dsps,
            f"{used.block_rams:g}",
            f"{found['clock_mhz']:g}, {found['clock']}",
        ]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    one, many = commands.add_parser("bundle"), commands.add_parser("table")
    one.add_argument("bundle", type=Path)
    one.add_argument("--batches", type=int, default=8)
    many.add_argument("--widths", type=int, nargs=3, default=[128, 512, 128])
    many.add_argument("--part", default=DEFAULT_PART)
    many.add_argument("--designs", type=int, default=len(ARRAYS), help="of each architecture, the smallest first")
    for command in (one, many):
        command.add_argument("lengths", type=Path, help="one length a line")
        command.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args()
    if options.command == "bundle":
        against_padding(options.bundle.read_bytes(), batches_from(options.lengths, options.batch_size, options.batches))
    else:
        table(batches_from(options.lengths, options.batch_size, 1)[0], options.widths, options.part, options.designs)


if __name__ == "__main__":
    main()
