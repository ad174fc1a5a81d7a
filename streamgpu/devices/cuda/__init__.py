"""The CUDA device, which runs on either of two drivers: CuPy, or the software one in `devices.emulated`."""
