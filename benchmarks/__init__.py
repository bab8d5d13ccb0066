"""Run each from the repository's root, as in `python -m benchmarks.suite`. docs/benchmarks.md has the method."""
