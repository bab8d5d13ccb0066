"""What each ONNX operator does to packed values. Every module here is imported, and registers its rules."""
