"""Time the operators of serving, recommendation and graphs beside the best of PyTorch and ONNX Runtime.

FOLDER holds the Azure trace, which paged decoding draws its lengths from.
"""

from __future__ import annotations

from benchmarks.cells import Benchmark, command_of
from benchmarks.serving_cases import CASES
from benchmarks.serving_table import row, tables
from measure.bench.peers import BFLOAT16

main = command_of(Benchmark(CASES, row, tables, ("pytorch", "onnxruntime", BFLOAT16)), __doc__, "build/serving")

if __name__ == "__main__":
    main()
