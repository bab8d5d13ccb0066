"""Run each from the repository's root, as in `python -m benchmarks.suite`. docs/method.md has the method."""
