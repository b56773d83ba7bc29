"""The GPU path: Triton kernels and CUDA graphs."""
