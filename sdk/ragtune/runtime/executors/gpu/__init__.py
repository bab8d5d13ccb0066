"""Running a bundle's CUDA or OpenCL kernels. CuPy, pyopencl and Triton are imported only for their own device."""
