"""JSON to columns and back. The kernels are driven by tables, so a new schema compiles nothing."""
