"""Measures streamgpu beside its peers. See docs/benchmarks.md for the method."""
