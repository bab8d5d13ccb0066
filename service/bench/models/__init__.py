"""A model's bundle beside the original, as PyTorch, ONNX Runtime and OpenVINO run it."""
