"""Runs a topology in a test, on a fake clock, with no broker and no threads."""

from streamgpu.testing.harness import Harness

__all__ = ["Harness"]
