"""A bundle beside PyTorch, ONNX Runtime and NumPy. docs/method.md gives the method."""
