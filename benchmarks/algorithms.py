"""Time a release's tuned bundles, today's default and today's tuned beside the fastest peer and the roofline.

FOLDER holds the Azure trace, which the decoding cases draw their lengths from.
"""

from __future__ import annotations

from benchmarks.algorithm_cases import CASES
from benchmarks.algorithm_table import row, tables
from benchmarks.cells import Benchmark, command_of

main = command_of(Benchmark(CASES, row, tables), __doc__, "build/algorithms")

if __name__ == "__main__":
    main()
