"""Where kernels run: the CPU, a CUDA GPU, or the CUDA path on a software driver."""
