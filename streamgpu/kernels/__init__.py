"""The kernel language, and its compilers for the CPU and for CUDA."""
