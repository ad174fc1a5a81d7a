"""Stream processing in Python, on compiled CPU and CUDA kernels."""
