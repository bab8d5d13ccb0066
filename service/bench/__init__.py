"""A bundle beside PyTorch, ONNX Runtime and NumPy. docs/benchmarks.md gives the method."""
