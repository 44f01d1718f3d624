"""Checks of our own CUDA kernels that need no GPU, and none of NVIDIA's packages."""
