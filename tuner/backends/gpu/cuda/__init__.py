"""CUDA: each block's work is printed as Triton, whose compiler shares it among threads. Nothing here loads TVM."""
