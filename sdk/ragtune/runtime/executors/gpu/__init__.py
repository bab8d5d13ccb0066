"""Running a bundle's CUDA or OpenCL kernels. CuPy and pyopencl are imported only when their device is opened.

All but executor.py and opencl.py need only NumPy and CuPy, since a folder of CUDA candidates carries a copy of them.
"""
