"""Tests many bytes at once on the CPU. Bit i of a result is about byte i. All `WIDTH` bytes must be in the buffer."""

# mypy: disable-error-code="empty-body"

from streamgpu.kernels.lang import Bytes, intrinsic

WIDTH = 32

_lowered = intrinsic("streamgpu.formats.json.vectors_ir")


@_lowered
def bytes_between(data: Bytes, at: int, low: int, high: int) -> int:
    """Which bytes from `at` are in `low..high`, ends included. The range may wrap from 255 to 0."""


@_lowered
def bytes_differing(data: Bytes, at: int, other: int) -> int:
    """Which bytes from `at` differ from those from `other`."""
