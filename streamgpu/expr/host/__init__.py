"""Functions of Arrow arrays, for what kernels do not do. None raises on a value: where it fails, it gives null."""
