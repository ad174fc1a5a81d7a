"""Functions of one row's values, in the kernel language, which generated kernels call."""
