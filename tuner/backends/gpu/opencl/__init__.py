"""OpenCL: each thread's work is written out as TIR, which TVM prints as source for the driver to compile."""
