"""The GPU back end: one lowering, for CUDA and OpenCL. The target says which."""
